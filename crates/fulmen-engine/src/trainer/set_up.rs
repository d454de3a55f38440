//! Everything before the loop: the ranks, the seed, the data, the model and the device.

use super::{Model, Session};
use crate::api::Arguments;
use crate::backend::{DataModule, Strategy, Task, Weights};
use crate::base::{Stage, files, seed};
use crate::checkpoint::Checkpoint;
use crate::dispatch::ReceiverId;
use crate::distributed::{Topic, broadcast_checkpoint};
use crate::hooks::{Hook, HookSet, format_outline};
use crate::optimization::TrainingAdapter;
use crate::run::Resume;
use anyhow::{Context, Result, bail};
use std::io::LineWriter;
use std::mem;

impl<B: TrainingAdapter> Session<'_, B> {
    /// Returns the checkpoint to resume or evaluate.
    pub(super) fn set_up(&mut self, model: &mut dyn Model<B>) -> Result<Option<Resume<B>>> {
        let stage = self.engine.cx.entry_point;
        self.frontend.prepare_device(&mut self.engine.cx)?;
        if self.engine.cx.channel.is_distributed() {
            self.check_entry_point_on_all_ranks()?;
            self.frontend.connect_devices(&mut self.engine.cx)?;
        }
        let start = self.load_start()?;
        let checkpoint = start.as_ref().map(|start| &start.checkpoint);
        self.broadcast_seed(checkpoint.filter(|_| stage != Stage::Fit))?;
        let init_weights = self.load_data_metadata(model, checkpoint)?;

        let is_lazy = model.get_task().is_none();
        if is_lazy {
            self.build_model(model, checkpoint)?;
        }
        self.record_blueprint(model)?;
        let task = model.get_task().context("the model has not been built")?;
        self.open_trace(start.is_some() && stage == Stage::Fit)?;
        self.register_data_module_and_task(task)?;
        self.register_callbacks(task)?;
        if is_lazy {
            let hooks = HookSet::of(&[Hook::PrepareData, Hook::Setup]);
            self.engine.hooks.receivers.remove_hooks(ReceiverId::DataModule, hooks);
        }
        self.call_setup_hooks(task)?;
        self.engine.emit_event(Hook::ConfigureModel, task)?;
        self.resolve_choice_hooks();

        task.convert(self.engine.cx.options.precision)?;
        if let Some(weights) = init_weights {
            task.set_weights(&weights).with_context(|| self.format_init_weights_error())?;
        }
        task.move_to_device(&self.engine.cx.backend)?;
        self.broadcast_weights(task)?;
        if let Some(observer) = &mut self.engine.hooks.observer {
            observer.attach(task, &mut self.engine.cx)?;
        }
        if stage == Stage::Fit {
            self.engine.cx.plan.gradient_reader = self.engine.find_gradient_reader();
            self.frontend.start_strategy(&mut self.engine.cx)?;
        }
        if self.engine.cx.options.print_loop {
            let receivers = &self.engine.hooks.receivers;
            let outline =
                format_outline(stage, &B::HOOK_ORDER, &|hook| receivers.format_receivers(hook));
            self.engine.cx.notice(outline);
        }
        Ok(start)
    }

    fn check_entry_point_on_all_ranks(&self) -> Result<()> {
        let cx = &self.engine.cx;
        let local = format!("`{}` under {}", cx.entry_point, cx.strategy.name());
        let all = cx.channel.all_gather_checked(Topic::SetUp, &local)?;
        if let Some(rank) = all.iter().position(|other| *other != all[0]) {
            bail!(
                "entry point mismatch: rank 0 called {}, rank {rank} called {}",
                all[0],
                all[rank]
            );
        }
        Ok(())
    }

    fn broadcast_seed(&mut self, evaluated: Option<&Checkpoint<B>>) -> Result<()> {
        let stored_seed =
            evaluated.map(Checkpoint::get_summary).transpose()?.map(|summary| summary.seed);
        let seed =
            self.start.seed.or(stored_seed).unwrap_or_else(|| self.frontend.get_default_seed());
        let cx = &mut self.engine.cx;
        cx.seeds.run_seed = cx.channel.broadcast_from_rank_zero(Topic::SetUp, &seed)?;
        Ok(())
    }

    fn format_init_weights_error(&self) -> String {
        let path = self.start.init_weights.clone().unwrap_or_default();
        format!("could not load `init_weights` from {}", path.display())
    }

    /// Exposes what `start`, or else `init_weights`, records about the data. Returns the initial
    /// weights on rank 0.
    fn load_data_metadata(
        &mut self,
        model: &dyn Model<B>,
        start: Option<&Checkpoint<B>>,
    ) -> Result<Option<Weights<B>>> {
        let path = self
            .start
            .init_weights
            .as_deref()
            .filter(|_| start.is_none() && self.engine.cx.rank() == 0);
        let init = path.map(Checkpoint::<B>::read_any_weights).transpose();
        let mut init = init.with_context(|| self.format_init_weights_error())?;
        // The other ranks receive only the state here, and the weights in `broadcast_weights`.
        let weights = init.as_mut().map(|init| mem::take(&mut init.weights));
        let cx = &mut self.engine.cx;
        let init = broadcast_checkpoint(&cx.channel, init)?;

        let stored_blueprint = start.and_then(Checkpoint::blueprint);
        self.spec.stored_blueprint =
            stored_blueprint.and_then(|stored| model.add_blueprint_defaults(&stored).ok());
        let origin = start.or(init.as_ref());
        let blueprint =
            origin.and_then(Checkpoint::blueprint).map_or_else(|| model.get_blueprint(), Ok)?;
        cx.data.saved_info = blueprint.get("data_info").unwrap_or_default();
        cx.data.saved_state = origin.map(|origin| origin.state.child("data")).unwrap_or_default();
        cx.data.uses_init_weights = init.is_some();
        Ok(weights)
    }

    /// Sets up the data module, and builds the task from its data info.
    fn build_model(
        &mut self,
        model: &mut dyn Model<B>,
        start: Option<&Checkpoint<B>>,
    ) -> Result<()> {
        let mut placeholder = self.frontend.create_placeholder_task();
        self.register_data_module_and_task(&placeholder)?;
        self.call_setup_hooks(&mut placeholder)?;
        let cx = &self.engine.cx;
        let info = match cx.data.saved_info.as_ref().filter(|_| cx.entry_point != Stage::Fit) {
            Some(info) => info.clone(),
            None => {
                cx.backend.with_data_module(|data| data.get_info()).transpose()?.unwrap_or_default()
            }
        };
        model.build_task(info, start, cx.seed()).context("could not build the model")
    }

    fn record_blueprint(&mut self, model: &dyn Model<B>) -> Result<()> {
        self.spec.blueprint = model.get_blueprint()?;
        let model_config = serde_json::to_value(self.spec.blueprint.values().get("config"))?;
        let configs = self.spec.config.iter().map(|config| &config.document).chain([&model_config]);
        let given_paths = self.start.ckpt_path.iter().chain(&self.start.init_weights).cloned();
        let cx = &mut self.engine.cx;
        cx.files.input_paths =
            configs.flat_map(files::find_input_paths).chain(given_paths).collect();
        cx.data.info = self.spec.blueprint.get("data_info").unwrap_or_default();
        Ok(())
    }

    fn call_setup_hooks(&mut self, task: &mut B::Task) -> Result<()> {
        let engine = &mut self.engine;
        let flags = engine
            .cx
            .backend
            .with_data_module(|data| (data.prepares_per_node(), data.needs_preparation()));
        let (is_per_node, needs_preparation) = flags.unwrap_or((true, true));
        if !needs_preparation {
            engine
                .hooks
                .receivers
                .remove_hooks(ReceiverId::DataModule, HookSet::of(&[Hook::PrepareData]));
        }
        let world = engine.cx.channel.world();
        if (if is_per_node { world.local_rank } else { world.rank }) == 0 {
            engine.emit_event(Hook::PrepareData, task)?;
        }
        // The other ranks must not read the data before it is written.
        engine.cx.channel.barrier(Topic::SetUp)?;
        self.needs_teardown = true;
        engine.dispatch(Hook::Setup, task, Arguments::Stage(engine.cx.entry_point))
    }

    fn broadcast_weights(&mut self, task: &B::Task) -> Result<()> {
        let cx = &mut self.engine.cx;
        if !cx.channel.is_distributed() {
            return Ok(());
        }
        let weights = task.get_weights();
        let layout: Vec<_> =
            weights.iter().map(|(name, tensor)| (name, B::describe_tensor(tensor))).collect();
        let all = cx
            .channel
            .all_gather_checked(Topic::SetUp, &seed::hash_name(&format!("{layout:?}")))?;
        if let Some(rank) = all.iter().position(|hash| *hash != all[0]) {
            bail!(
                "rank {rank} has a different model than rank 0: build the same model on all ranks"
            );
        }
        cx.strategy.broadcast_weights(task)
    }

    fn open_trace(&mut self, append: bool) -> Result<()> {
        let cx = &mut self.engine.cx;
        if cx.options.trace_hooks && cx.rank() == 0 {
            let file = files::open_run_log(cx.run_dir()?, "hooks.txt", append)?;
            self.engine.hooks.trace = Some(LineWriter::new(file));
        }
        Ok(())
    }
}
