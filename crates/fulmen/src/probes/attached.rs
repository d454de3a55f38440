//! The active probes of one trainer call: arming, module observation and firing.

use super::capture::{CaptureBuffer, CapturedCall, ProbeObserver, Target};
use super::firing::{format_log_prefix, format_module_path, unscale_gradient};
use super::selector::NamedModule;
use super::{Direction, Firing, Probe};
use crate::api::EngineContext;
use crate::api::backend::Torch;
use crate::hooks::{Hook, HookSet};
use crate::nn::tap::{self, ModuleId, Observing};
use crate::nn::{Module, ModuleExt, State};
use crate::{Context, DynTask, Result, Stage, seed};
use anyhow::Context as _;
use fulmen_engine::api::HookObserver;
use fulmen_engine::config_error;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

const EPOCH_END_HOOKS: HookSet = HookSet::of(&[
    Hook::OnTrainEpochEnd,
    Hook::OnTrainEnd,
    Hook::OnValidationEpochEnd,
    Hook::OnTestEpochEnd,
    Hook::OnPredictEpochEnd,
]);

/// The arming state of a probe. Saved in checkpoints.
#[derive(Default, Serialize, Deserialize)]
struct ArmingState {
    /// The call count of each trigger hook.
    counters: BTreeMap<String, u64>,
    /// The module paths on which the probe has fired since it was armed; `None` if it is not armed.
    #[serde(rename = "spent")]
    fired_paths: Option<BTreeSet<String>>,
    is_removed: bool,
}

struct AttachedProbe {
    probe: Probe,
    arming: ArmingState,
}

impl AttachedProbe {
    fn has_trigger(&self, hooks: [Hook; 2]) -> bool {
        hooks.iter().any(|hook| self.probe.triggers.contains(hook))
    }

    /// Metrics logged in the sanity check are discarded, so a probe is enabled there only if it has
    /// a sanity-check trigger.
    fn is_enabled(&self, cx: &Context) -> bool {
        let has_sanity_check_trigger =
            self.has_trigger([Hook::OnSanityCheckStart, Hook::OnSanityCheckEnd]);
        !self.arming.is_removed && (has_sanity_check_trigger || !cx.is_sanity_check())
    }

    fn is_pending(&self, path: &str) -> bool {
        !self.arming.is_removed
            && self
                .arming
                .fired_paths
                .as_ref()
                .is_some_and(|fired_paths| !fired_paths.contains(path))
    }

    /// These triggers run after the forward pass, too late to register gradient hooks.
    fn needs_early_capture(&self) -> bool {
        self.probe.direction == Direction::Gradient
            && self.has_trigger([Hook::OnBeforeBackward, Hook::Backward])
    }

    fn needs_observation(&self, cx: &Context) -> bool {
        (self.arming.fired_paths.is_some() || self.needs_early_capture())
            && self.is_enabled(cx)
            && self.probe.stage.is_none_or(|stage| stage == cx.stage())
    }

    /// Runs `body` on the probe function, with gradient tracking disabled and a separate RNG seed.
    fn call_function(
        &mut self,
        path: Option<&str>,
        cx: &mut Context,
        body: impl FnOnce(&mut dyn super::ProbeFn, &str, &mut Context) -> Result<()>,
    ) -> Result<()> {
        let Probe { name, function, .. } = &mut self.probe;
        let [name_hash, path_hash] = [name.as_str(), path.unwrap_or("/")].map(seed::hash_name);
        let prefix = format_log_prefix(name, cx.stage());
        let seed = seed::mix([cx.0.get_position_seed(), name_hash, path_hash]);
        let result =
            cx.0.call_probe(seed, |cx| body(&mut **function, &prefix, Context::wrap_mut(cx)));
        let format_location = || {
            path.map_or("at the end of an epoch".to_owned(), |path| {
                format!("on {}", format_module_path(path))
            })
        };
        result.with_context(|| format!("the probe `{name}` failed {}", format_location()))
    }
}

/// The probes of one run.
#[derive(Default)]
pub(crate) struct Probes {
    probes: Vec<AttachedProbe>,
    /// `false` until the module tree is complete.
    is_attached: bool,
    /// The nesting depth of hook calls; a step with manual optimization contains nested calls.
    call_depth: usize,
    buffer: Rc<RefCell<CaptureBuffer>>,
    observing: Option<Observing>,
}

impl Probes {
    pub(super) fn new(probes: Vec<Probe>) -> Self {
        let attached =
            probes.into_iter().map(|probe| AttachedProbe { probe, arming: ArmingState::default() });
        Self { probes: attached.collect(), ..Self::default() }
    }

    pub(super) fn into_probes(self) -> impl Iterator<Item = Probe> {
        self.probes.into_iter().map(|attached| attached.probe)
    }

    pub fn list_names(&self) -> impl Iterator<Item = String> {
        self.probes.iter().map(|attached| attached.probe.name.clone())
    }

    /// Validates each probe against `task`, and prints its selected modules.
    fn select_modules(&mut self, task: &dyn Module, cx: &mut Context) -> Result<()> {
        let modules = task.named_modules();
        for AttachedProbe { probe, .. } in &self.probes {
            let select = || {
                let selected = probe.selector.select_checked(probe.limit, &modules)?;
                for (path, module) in &selected {
                    probe.function.check(*module).map_err(|error| {
                        config_error!("{}: {error:#}", format_module_path(path))
                    })?;
                }
                anyhow::Ok(selected)
            };
            let selected = select()
                .with_context(|| format!("the probe `{}` cannot be attached", probe.name))?;
            cx.notice(describe_probe(probe, &selected));
        }
        self.is_attached = true;
        Ok(())
    }

    /// Suspends observation, fires the captured calls and runs `body`, then resumes observation for
    /// the probes that are still armed.
    fn run_unobserved(
        &mut self,
        task: &dyn Module,
        cx: &mut Context,
        body: impl FnOnce(&mut Self, &mut Context) -> Result<()>,
    ) -> Result<()> {
        self.observing = None;
        self.sync_removed_flags(cx);
        let calls = self.buffer.borrow_mut().take_calls()?;
        if self.call_depth == 0 && (cx.batch_size().is_none() || cx.stage() != Stage::Fit) {
            self.end_batch();
        }
        if !calls.is_empty() {
            self.fire_probes(calls, &task.named_modules(), cx)?;
        }
        body(self, cx)?;
        self.sync_removed_flags(cx);
        if self.is_attached
            && self.call_depth > 0
            && self.probes.iter().any(|attached| attached.needs_observation(cx))
        {
            self.start_observing(&task.named_modules(), cx)?;
        }
        Ok(())
    }

    fn sync_removed_flags(&mut self, cx: &Context) {
        for AttachedProbe { probe, arming } in &mut self.probes {
            arming.is_removed = cx.0.backend.active_probes.get(&probe.name) == Some(&false);
        }
    }

    fn arm_probes(&mut self, hook: Hook, cx: &mut Context) -> Result<()> {
        for attached in &mut self.probes {
            if !attached.is_enabled(cx) {
                continue;
            }
            if EPOCH_END_HOOKS.contains(hook) {
                attached
                    .call_function(None, cx, |function, name, cx| function.end_epoch(name, cx))?;
            }
            if attached.probe.triggers.contains(&hook) {
                let call_count =
                    attached.arming.counters.entry(hook.name().to_owned()).or_default();
                if call_count.is_multiple_of(attached.probe.period) {
                    attached.arming.fired_paths = Some(BTreeSet::new());
                }
                *call_count += 1;
            }
        }
        Ok(())
    }

    /// Resolves the selectors again, because module addresses may have changed since the last hook.
    fn start_observing(&mut self, modules: &[NamedModule], cx: &Context) -> Result<()> {
        let mut targets: HashMap<_, Vec<_>> = HashMap::new();
        for (index, attached) in
            self.probes.iter().enumerate().filter(|(_, attached)| attached.needs_observation(cx))
        {
            let Probe { selector, limit, direction, function, .. } = &attached.probe;
            for (path, module) in selector.select(*limit, modules)? {
                if attached.is_pending(path) || attached.needs_early_capture() {
                    targets.entry(ModuleId::of(*module)).or_default().push(Rc::new(Target {
                        probe_index: index,
                        path: path.clone(),
                        module: ModuleId::of(*module),
                        direction: *direction,
                        capture: function.capture(),
                        kept: module.named_kept(),
                        is_captured: false.into(),
                    }));
                }
            }
        }
        self.observing =
            Some(tap::observe(Rc::new(ProbeObserver { targets, buffer: self.buffer.clone() })));
        Ok(())
    }

    fn fire_probes(
        &mut self,
        calls: Vec<CapturedCall>,
        modules: &[NamedModule],
        cx: &mut Context,
    ) -> Result<()> {
        let mut visited_paths = vec![BTreeSet::new(); self.probes.len()];
        for CapturedCall { target, mut inputs, mut outputs, kept, is_skipped } in calls {
            self.sync_removed_flags(cx);
            let (attached, path) = (&mut self.probes[target.probe_index], target.path.as_str());
            if !attached.is_pending(path) {
                continue;
            }
            let is_first = visited_paths[target.probe_index].insert(path.to_owned());
            if is_skipped || !(is_first || target.capture == super::Capture::NonFinite) {
                continue;
            }
            // The step may have moved or dropped the module after the call was captured.
            let find_at_path =
                || modules.iter().filter(|(other, _)| other == path).map(|(_, module)| *module);
            let same_module = find_at_path().find(|module| ModuleId::of(*module) == target.module);
            let Some(module) = same_module.or_else(|| find_at_path().next()) else { continue };
            let loss_scale = cx.0.loss_scale().filter(|_| target.direction == Direction::Gradient);
            for gradient in inputs.iter_mut().chain(&mut outputs).flatten() {
                *gradient = unscale_gradient(gradient, loss_scale);
            }
            attached.call_function(Some(path), cx, |function, log_prefix, cx| {
                let (direction, inputs, outputs, kept) =
                    (target.direction, &inputs, &outputs, &kept);
                function.fire(
                    &Firing {
                        module,
                        path,
                        direction,
                        inputs,
                        outputs,
                        kept,
                        log_prefix,
                        loss_scale,
                    },
                    cx,
                )
            })?;
        }
        for (attached, visited_paths) in self
            .probes
            .iter_mut()
            .zip(visited_paths)
            .filter(|(_, visited_paths)| !visited_paths.is_empty())
        {
            attached.arming.fired_paths.get_or_insert_default().extend(visited_paths);
            let selected = attached.probe.selector.select(attached.probe.limit, modules)?;
            if !selected.iter().any(|(path, _)| attached.is_pending(path)) {
                attached.arming.fired_paths = None;
            }
        }
        Ok(())
    }

    fn save_probes(&mut self, cx: &Context) -> Result<State> {
        self.sync_removed_flags(cx);
        let mut states = State::new();
        for AttachedProbe { probe, arming } in &self.probes {
            let function_state = probe.function.state_dict();
            let mut state = State::new();
            state.put("arming", arming)?;
            state.put_child(
                "function",
                function_state.with_context(|| {
                    format!("failed to save the state of probe `{}`", probe.name)
                })?,
            );
            states.put_child(&probe.name, state);
        }
        Ok(states)
    }

    /// Restores probes by name. A probe that is not in the checkpoint keeps its initial state.
    fn load_probes(&mut self, states: &State, cx: &mut Context) -> Result<()> {
        for AttachedProbe { probe, arming } in
            self.probes.iter_mut().filter(|attached| states.contains(&attached.probe.name))
        {
            let state = states.child(&probe.name);
            *arming = state.get("arming")?;
            cx.0.backend.active_probes.insert(probe.name.clone(), !arming.is_removed);
            // `on_load_checkpoint` has just armed the probe; the saved state predates that.
            if probe.triggers.contains(&Hook::OnLoadCheckpoint) {
                arming.fired_paths = Some(BTreeSet::new());
            }
            probe.function.load_state_dict(&state.child("function")).with_context(|| {
                format!(
                    "failed to restore the state of probe `{}`; if its function has changed, rename the probe",
                    probe.name
                )
            })?;
        }
        Ok(())
    }
}

impl HookObserver<Torch> for Probes {
    fn triggers(&self) -> HookSet {
        let triggers = self.probes.iter().map(|attached| HookSet::of(&attached.probe.triggers));
        triggers.fold(EPOCH_END_HOOKS, HookSet::union)
    }

    fn reads_gradients(&self) -> bool {
        self.probes.iter().any(|attached| attached.probe.direction == Direction::Gradient)
    }

    fn attach(&mut self, task: &dyn DynTask, cx: &mut EngineContext) -> Result<()> {
        self.select_modules(task, Context::wrap_mut(cx))
    }

    fn trigger(&mut self, hook: Hook, task: &dyn DynTask, cx: &mut EngineContext) -> Result<()> {
        self.run_unobserved(task, Context::wrap_mut(cx), |this, cx| this.arm_probes(hook, cx))
    }

    /// Modules are observed only while a receiver runs.
    fn enter_call(&mut self, task: &dyn DynTask, cx: &mut EngineContext) -> Result<()> {
        self.call_depth += 1;
        self.flush(task, cx)
    }

    fn exit_call(&mut self, task: &dyn DynTask, cx: &mut EngineContext) -> Result<()> {
        self.call_depth -= 1;
        self.flush(task, cx)
    }

    fn flush(&mut self, task: &dyn DynTask, cx: &mut EngineContext) -> Result<()> {
        self.run_unobserved(task, Context::wrap_mut(cx), |_, _| Ok(()))
    }

    /// Discards this batch's pending gradient hooks, which cannot be saved in a checkpoint.
    fn end_batch(&mut self) {
        self.buffer.borrow_mut().clear_gradient_watches();
    }

    fn save_state(&mut self, cx: &EngineContext) -> Result<State> {
        self.save_probes(Context::wrap(cx))
    }

    fn load_state(&mut self, state: &State, cx: &mut EngineContext) -> Result<()> {
        self.load_probes(state, Context::wrap_mut(cx))
    }
}

fn describe_probe(probe: &Probe, modules: &[&NamedModule]) -> String {
    const MAX_LISTED_PATHS: usize = 12;
    let mut paths: Vec<_> =
        modules.iter().take(MAX_LISTED_PATHS).map(|(path, _)| format_module_path(path)).collect();
    if modules.len() > MAX_LISTED_PATHS {
        paths.push(format!("and {} more", modules.len() - MAX_LISTED_PATHS));
    }
    let pass = if probe.direction == Direction::Gradient { "gradients" } else { "forward pass" };
    let triggers: Vec<_> = probe.triggers.iter().map(|hook| hook.name()).collect();
    let period = if probe.period > 1 {
        format!(", once every {} calls", probe.period)
    } else {
        String::new()
    };
    let (name, paths, triggers) = (&probe.name, paths.join(", "), triggers.join(", "));
    format!("The probe `{name}` observes the {pass} of {paths}; it is armed by {triggers}{period}.")
}
