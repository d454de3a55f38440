//! The receivers of one run, in calling order, and the states of its callbacks.

use crate::api::{Adapter, Callback, CallbackRole, Context};
use crate::backend::{Receiver, State};
use crate::base::seed;
use crate::config_error;
use crate::hooks::{Hook, HookKind, HookSet, SkipRule};
use anyhow::{Context as _, Result};

/// Ordered like the calls of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReceiverId {
    DataModule,
    Callback(usize),
    Task,
}

impl ReceiverId {
    /// Its name in `skip_hooks`, and the key of the data module and the task.
    fn role_name(self) -> &'static str {
        match self {
            Self::DataModule => "data",
            Self::Callback(_) => "callbacks",
            Self::Task => "task",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ReceiverEntry {
    pub id: ReceiverId,
    pub name: &'static str,
    /// Names the receiver's state in a checkpoint.
    pub key: String,
    /// Makes the receiver's random numbers independent of the other receivers.
    pub seed: u64,
    /// The hooks that it implements, without the skipped ones.
    pub hooks: HookSet,
}

impl ReceiverEntry {
    fn matches_rule(&self, rule: &SkipRule) -> bool {
        let names = [self.id.role_name(), self.name, &self.key];
        rule.receiver.as_deref().is_none_or(|name| names.contains(&name))
    }
}

pub(crate) struct Receivers<B: Adapter> {
    /// Includes callbacks that are replaced by the task's, which have no entry.
    pub callbacks: Vec<Box<B::Callback>>,
    pub entries: Vec<ReceiverEntry>,
    /// The hooks that are skipped for all receivers.
    pub skipped_hooks: HookSet,
    /// The callback states with which every scope starts.
    pub initial_states: State<B>,
}

impl<B: Adapter> Receivers<B> {
    pub fn new(callbacks: Vec<Box<B::Callback>>) -> Self {
        let (skipped_hooks, initial_states) = Default::default();
        Self { callbacks, entries: Vec::new(), skipped_hooks, initial_states }
    }

    /// Registers the data module or the task.
    pub fn register(&mut self, id: ReceiverId, receiver: &(impl Receiver<B> + ?Sized)) {
        self.add_entry(id, receiver.name(), id.role_name().to_owned(), receiver.hooks());
    }

    pub fn register_callback(&mut self, index: usize) {
        let callback = &self.callbacks[index];
        let base = callback.get_state_key();
        let mut keys = std::iter::once(base.clone()).chain((2..).map(|n| format!("{base}#{n}")));
        let key = keys.find(|key| self.entries.iter().all(|entry| entry.key != *key));
        let (name, hooks) = (callback.name(), callback.hooks());
        self.add_entry(ReceiverId::Callback(index), name, key.unwrap_or_default(), hooks);
    }

    fn add_entry(&mut self, id: ReceiverId, name: &'static str, key: String, hooks: HookSet) {
        self.entries.push(ReceiverEntry { id, name, seed: seed::hash_name(&key), key, hooks });
        let mut entries = std::mem::take(&mut self.entries);
        entries.sort_by_key(|entry| (self.runs_after_task(entry), entry.id));
        self.entries = entries;
    }

    fn get_callback(&self, entry: &ReceiverEntry) -> Option<&B::Callback> {
        if let ReceiverId::Callback(index) = entry.id { Some(&self.callbacks[index]) } else { None }
    }

    pub fn runs_after_task(&self, entry: &ReceiverEntry) -> bool {
        self.get_callback(entry).is_some_and(Callback::runs_after_task)
    }

    pub fn iter_receivers(&self, hook: Hook) -> impl Iterator<Item = &ReceiverEntry> {
        self.entries.iter().filter(move |entry| entry.hooks.contains(hook))
    }

    pub fn has_receiver(&self, hook: Hook) -> bool {
        self.iter_receivers(hook).next().is_some()
    }

    pub fn is_implemented_by(&self, id: ReceiverId, hook: Hook) -> bool {
        self.iter_receivers(hook).any(|entry| entry.id == id)
    }

    pub fn task_implements(&self, hook: Hook) -> bool {
        self.is_implemented_by(ReceiverId::Task, hook)
    }

    pub fn has_role(&self, role: CallbackRole) -> bool {
        self.callbacks.iter().any(|callback| callback.get_role() == role)
    }

    pub fn remove_hooks(&mut self, id: ReceiverId, hooks: HookSet) {
        for entry in self.entries.iter_mut().filter(|entry| entry.id == id) {
            entry.hooks = entry.hooks.without(hooks);
        }
    }

    pub fn apply_skip_rule(&mut self, rule: &SkipRule) {
        let hooks = HookSet::of(&[rule.hook]);
        if rule.receiver.is_none() {
            self.skipped_hooks = self.skipped_hooks.union(hooks);
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.matches_rule(rule)) {
            entry.hooks = entry.hooks.without(hooks);
        }
    }

    pub fn check_skip_rule(&self, rule: &SkipRule) -> Result<()> {
        match &rule.receiver {
            Some(name) if !self.entries.iter().any(|entry| entry.matches_rule(rule)) => {
                let names: Vec<_> = self.entries.iter().map(|entry| entry.name).collect();
                Err(config_error!(
                    "`skip_hooks` names `{name}`, which is not in this run: \
                     choose from task, data, callbacks, {}",
                    names.join(", ")
                ))
            }
            _ => Ok(()),
        }
    }

    /// The names of the receivers that `hook` calls, for the loop outline.
    pub fn format_receivers(&self, hook: Hook) -> String {
        if self.skipped_hooks.contains(hook) {
            return "(skipped)".to_owned();
        }
        let count = if hook.kind() == HookKind::Choice { 1 } else { usize::MAX };
        Vec::from_iter(self.iter_receivers(hook).take(count).map(|entry| entry.name)).join(", ")
    }

    /// The key and index of each callback that has state.
    fn list_stateful_callbacks(&self) -> Vec<(String, usize)> {
        let get_callback = |entry: &ReceiverEntry| match entry.id {
            ReceiverId::Callback(index) => Some((entry.key.clone(), index)),
            _ => None,
        };
        self.iter_receivers(Hook::StateDict).filter_map(get_callback).collect()
    }

    /// The keys of the callbacks that a resume can neither add nor remove.
    fn list_required_keys(&self) -> Vec<String> {
        let callbacks = self.list_stateful_callbacks().into_iter();
        let is_required =
            |index: usize| self.callbacks[index].get_role() == CallbackRole::Finetuning;
        callbacks.filter_map(|(key, index)| is_required(index).then_some(key)).collect()
    }

    pub fn save_callback_states(&self) -> Result<State<B>> {
        let (mut states, mut keys) = (State::<B>::new(), Vec::new());
        for (key, index) in self.list_stateful_callbacks() {
            states.put_child(&key, self.callbacks[index].save_state()?);
            keys.push(key);
        }
        states.put("keys", &keys)?;
        states.put("required_keys", &self.list_required_keys())?;
        Ok(states)
    }

    /// Loads the states by key, and returns the keys that are only stored or only in this run.
    pub fn load_callback_states(&mut self, states: &State<B>) -> Result<Vec<String>> {
        let mut unmatched: Vec<String> = states.get("keys")?;
        let mut required: Vec<String> = states.get("required_keys").unwrap_or_else(|_| {
            // Release 0.1.0 did not store this list, and had one such callback.
            unmatched.iter().filter(|key| key.starts_with("BackboneFinetuning")).cloned().collect()
        });
        required.extend(self.list_required_keys());
        for (key, index) in self.list_stateful_callbacks() {
            if let Some(position) = unmatched.iter().position(|stored| *stored == key) {
                unmatched.remove(position);
                let result = self.callbacks[index].load_state(&states.child(&key));
                result.with_context(|| format!("`load_state_dict` of {key} failed"))?;
            } else {
                unmatched.push(key);
            }
        }
        // The checkpoint determines which parameters are frozen, so the change would have no effect.
        match unmatched.iter().find(|key| required.contains(key)) {
            None => Ok(unmatched),
            Some(key) => Err(config_error!(
                "{key} cannot be added to or removed from a run: start a new run directory with the \
                 checkpoint as `init_weights`"
            )),
        }
    }

    /// Whether the callback with the state key `key` is in this run and confirms its stop request.
    pub fn confirms_stop(&self, key: &str, cx: &Context<B>) -> bool {
        let entries = self.entries.iter().filter(|entry| entry.key == key);
        entries
            .filter_map(|entry| self.get_callback(entry))
            .any(|callback| callback.confirms_stop_request(cx))
    }
}
