//! Merges config files and flags, as LightningCLI does.

use super::classes::{CLASS_PATH, Catalog, INIT_ARGS, build_inline_schema};
use super::diagnostic::ConfigDiagnostic;
use super::node::{MAX_DEPTH, Node, Origin, Value};

/// The catalog for each key that names a class.
#[derive(Clone, Copy)]
pub(in crate::cli) struct Catalogs<'a> {
    pub model: &'a Catalog,
    pub data: &'a Catalog,
    pub optimizer: &'a Catalog,
    pub lr_scheduler: &'a Catalog,
    pub callbacks: &'a Catalog,
    pub loggers: &'a Catalog,
}

impl<'a> Catalogs<'a> {
    pub fn by_key(self) -> [(&'static str, &'a Catalog); 6] {
        [
            ("model", self.model),
            ("data", self.data),
            ("optimizer", self.optimizer),
            ("lr_scheduler", self.lr_scheduler),
            ("trainer.callbacks", self.callbacks),
            ("trainer.logger", self.loggers),
        ]
    }
}

/// The kind of a config position, which determines how two values there are merged.
#[derive(Clone, Copy)]
enum Slot<'a> {
    Root,
    Trainer,
    Class(&'a Catalog),
    OptionalClass(&'a Catalog),
    Classes(&'a Catalog),
    Plain,
}

pub(in crate::cli) struct Layers<'a> {
    catalogs: Catalogs<'a>,
    /// Warnings about options that merging has dropped.
    pub warnings: Vec<String>,
}

impl<'a> Layers<'a> {
    pub fn new(catalogs: Catalogs<'a>) -> Self {
        Self { catalogs, warnings: Vec::new() }
    }

    pub fn combine<'n>(
        &mut self,
        layers: impl Iterator<Item = &'n Node>,
    ) -> Result<Node, ConfigDiagnostic> {
        let mut root = Node::default();
        for layer in layers {
            self.merge(&mut root, layer, Slot::Root)?;
        }
        Ok(root)
    }

    fn get_child_slot(&self, parent: Slot, key: &str) -> Slot<'a> {
        match (parent, key) {
            (Slot::Root, "trainer") => Slot::Trainer,
            (Slot::Root, "model") => Slot::Class(self.catalogs.model),
            (Slot::Root, "data") => Slot::Class(self.catalogs.data),
            (Slot::Root, "optimizer") => Slot::OptionalClass(self.catalogs.optimizer),
            (Slot::Root, "lr_scheduler") => Slot::OptionalClass(self.catalogs.lr_scheduler),
            (Slot::Trainer, "callbacks") => Slot::Classes(self.catalogs.callbacks),
            (Slot::Trainer, "logger") => Slot::Classes(self.catalogs.loggers),
            _ => Slot::Plain,
        }
    }

    fn merge(
        &mut self,
        base: &mut Node,
        overlay: &Node,
        slot: Slot<'a>,
    ) -> Result<(), ConfigDiagnostic> {
        let is_map = matches!(overlay.value, Value::Map(_));
        let is_numbered = !overlay.entries().is_empty()
            && overlay.entries().iter().all(|(key, _)| key.parse::<usize>().is_ok());
        match (slot, &mut base.value) {
            // An empty section changes nothing.
            (Slot::Root | Slot::Trainer | Slot::Class(_), _) if overlay.is_null() => {}
            (Slot::Root | Slot::Trainer, _) if !is_map => overlay.check_keys::<&str>(&[])?,
            _ if overlay.is_null() => *base = overlay.clone(),
            // `logger` is a boolean or a list.
            (Slot::Classes(_), _) if matches!(overlay.value, Value::Bool(_)) => {
                *base = overlay.clone()
            }
            (Slot::Class(catalog) | Slot::OptionalClass(catalog), _) => {
                let entry = catalog.normalize(overlay)?;
                if let Some(path) = entry.get(CLASS_PATH) {
                    self.change_class(base, path, catalog)?;
                }
                self.merge_keys(base, &entry, Slot::Plain)?;
            }
            (_, Value::List(items)) if is_numbered => {
                for (key, value) in overlay.entries() {
                    let count = items.len();
                    let item = (key.parse().ok().and_then(|index: usize| items.get_mut(index)))
                        .ok_or_else(|| {
                            ConfigDiagnostic::new(format!(
                                "index {key} is out of range: the list has {count} items"
                            ))
                            .at_node(value)
                        });
                    item.and_then(|item| self.merge(item, value, get_item_slot(slot)))
                        .map_err(|diagnostic| diagnostic.under_key(key))?;
                }
            }
            (_, Value::List(items)) if continues_last_item(items, overlay, slot) => {
                let last = items.len() - 1;
                self.merge(&mut items[last], overlay, get_item_slot(slot))
                    .map_err(|diagnostic| diagnostic.under_key(last))?;
            }
            (Slot::Classes(_), _) => {
                *base = overlay.with_value(Value::List(self.normalize_items(overlay, slot)?))
            }
            // A map with integer keys, such as a per-epoch schedule, is replaced as a whole.
            _ if is_map && !is_numbered => self.merge_keys(base, overlay, slot)?,
            _ => *base = overlay.clone(),
        }
        Ok(())
    }

    fn merge_keys(
        &mut self,
        base: &mut Node,
        overlay: &Node,
        slot: Slot<'a>,
    ) -> Result<(), ConfigDiagnostic> {
        if !matches!(base.value, Value::Map(_)) {
            *base = overlay.with_value(Value::Map(Vec::new()));
        }
        base.source_text = None;
        for (key, value) in overlay.entries() {
            if matches!(slot, Slot::Root) && key.contains('.') {
                self.merge_keys(base, &expand_dotted_key(key, value)?, slot)?;
                continue;
            }
            let name = key.strip_suffix('+').unwrap_or(key);
            let inner = self.get_child_slot(slot, name);
            let merged = if name == key {
                self.merge(base.entry(name), value, inner)
            } else {
                self.append(base.entry(name), value, inner)
            };
            merged.map_err(|diagnostic| diagnostic.under_key(name))?;
        }
        Ok(())
    }

    fn normalize_items(
        &mut self,
        list: &Node,
        slot: Slot<'a>,
    ) -> Result<Vec<Node>, ConfigDiagnostic> {
        let item = |(index, item): (usize, &Node)| match slot {
            Slot::Classes(catalog) => {
                catalog.normalize(item).map_err(|diagnostic| diagnostic.under_key(index))
            }
            _ => Ok(item.clone()),
        };
        list.items().iter().enumerate().map(item).collect()
    }

    fn append(
        &mut self,
        base: &mut Node,
        appended: &Node,
        slot: Slot<'a>,
    ) -> Result<(), ConfigDiagnostic> {
        let mut items = base.items().to_vec();
        items.retain(|item| !matches!((slot, &item.value), (Slot::Classes(_), Value::Bool(_))));
        for item in self.normalize_items(appended, slot)? {
            // The stored config already has the item that the same command appended in the first
            // process.
            if let Some(index) =
                items.iter().position(|old| old.is_stored && is_superset(old, &item))
            {
                items.remove(index);
            }
            items.push(item);
        }
        *base = appended.with_value(Value::List(items));
        Ok(())
    }

    /// Drops the previous class's arguments that the new class rejects or that were defaults.
    /// Arguments from flags are kept and validated, because they were given for this command.
    fn change_class(
        &mut self,
        entry: &mut Node,
        to: &Node,
        catalog: &Catalog,
    ) -> Result<(), ConfigDiagnostic> {
        let Some(from) = entry.get(CLASS_PATH).filter(|from| from.text() != to.text()) else {
            return Ok(());
        };
        let (old, new) =
            (&catalog.classes[catalog.find(from)?], &catalog.classes[catalog.find(to)?]);
        let (old_schema, new_schema) =
            (build_inline_schema(old.schema_fn), build_inline_schema(new.schema_fn));
        let Some(mut args) = entry.take(INIT_ARGS) else { return Ok(()) };
        let mut dropped_keys = Vec::new();
        for (key, value) in args.clone().entries() {
            if matches!(value.origin, Origin::Flag(_)) {
                continue;
            }
            let single_arg = args.with_value(Value::Map(vec![(key.clone(), value.clone())]));
            let is_default = old_schema["properties"][key].get("default") == Some(&value.read()?);
            let is_accepted = new_schema["properties"].get(key).is_some()
                && (new.resolve)(&single_arg, catalog)
                    .err()
                    .is_none_or(|error| error.is_missing_key());
            if is_default || !is_accepted {
                args.take(key);
                dropped_keys.extend((!is_default).then(|| key.clone()));
            }
        }
        if !dropped_keys.is_empty() {
            let (old, new, keys) = (&old.name, &new.name, dropped_keys.join(", "));
            self.warnings
                .push(format!("{new} replaces {old}; these options of {old} are dropped: {keys}."));
        }
        *entry.entry(INIT_ARGS) = args;
        Ok(())
    }
}

/// Whether `overlay` modifies the last item, as `--trainer.callbacks.patience 3` does, instead of
/// replacing the list.
fn continues_last_item(items: &[Node], overlay: &Node, slot: Slot) -> bool {
    let is_dotted_flag = matches!(overlay.origin, Origin::Flag(_)) && overlay.source_text.is_none();
    items.last().is_some_and(|last| matches!(last.value, Value::Map(_)))
        && matches!(overlay.value, Value::Map(_))
        && overlay.get(CLASS_PATH).is_none()
        && (is_dotted_flag || matches!(slot, Slot::Classes(_)))
}

fn get_item_slot(list: Slot) -> Slot {
    match list {
        Slot::Classes(catalog) => Slot::Class(catalog),
        _ => Slot::Plain,
    }
}

/// Converts the key `a.b` and its value to `{a: {b: value}}`.
fn expand_dotted_key(path: &str, value: &Node) -> Result<Node, ConfigDiagnostic> {
    if path.split('.').count() > MAX_DEPTH {
        return Err(ConfigDiagnostic::new(format!(
            "a dotted key may have at most {MAX_DEPTH} parts"
        ))
        .at_node(value));
    }
    let wrap = |inner, key: &str| value.with_value(Value::Map(vec![(key.to_owned(), inner)]));
    Ok(path.rsplit('.').fold(value.clone(), wrap))
}

/// Whether `resolved` contains every value in `subset`.
fn is_superset(resolved: &Node, subset: &Node) -> bool {
    match (&resolved.value, &subset.value) {
        (_, Value::Map(entries)) => (entries.iter())
            .all(|(key, value)| resolved.get(key).is_some_and(|old| is_superset(old, value))),
        (Value::List(old), _) => {
            old.len() == subset.items().len()
                && old.iter().zip(subset.items()).all(|(old, new)| is_superset(old, new))
        }
        (Value::Number(old), Value::Number(new)) => old.as_f64() == new.as_f64(),
        (Value::Bool(old), Value::Bool(new)) => old == new,
        _ => resolved.text() == subset.text(),
    }
}
