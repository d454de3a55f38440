//! Finds the checkpoint that a session starts from, and distributes it to all ranks.

use super::Session;
use crate::backend::Strategy;
use crate::base::Stage;
use crate::base::files::ownership;
use crate::checkpoint::{Checkpoint, RunDirectory};
use crate::config_error;
use crate::distributed::{Shard, Topic, broadcast_checkpoint};
use crate::optimization::TrainingAdapter;
use crate::run::{Resume, ResumeSource};
use anyhow::Result;

impl<B: TrainingAdapter> Session<'_, B> {
    /// Returns the checkpoint to resume or evaluate, and sets the shard of this rank.
    pub(super) fn load_start(&mut self) -> Result<Option<Resume<B>>> {
        let start = if self.engine.cx.rank() == 0 { self.find_checkpoint()? } else { None };
        let start = self.broadcast_start(start)?;
        let cx = &mut self.engine.cx;
        let world = cx.channel.world();
        // A resumed run keeps its total batch size on any number of ranks.
        let resumed = start.as_ref().filter(|_| cx.entry_point == Stage::Fit);
        let layout = resumed.map(|start| start.checkpoint.get_rank_layout()).transpose()?;
        let batches_per_step = match layout {
            Some(layout) => layout.map_or(1, |layout| layout.batches_per_step),
            None if cx.strategy.divides_batch_size() => 1,
            None => world.size,
        };
        let shard = Shard { rank: world.rank, ranks: world.size, batches_per_step };
        cx.plan.shard = (world.size > 1 || layout.flatten().is_some()).then_some(shard);
        Ok(start)
    }

    fn find_checkpoint(&mut self) -> Result<Option<Resume<B>>> {
        let given = self.start.ckpt_path.as_ref().map(Checkpoint::<B>::read).transpose()?;
        let Some((checkpoint, last_error)) = self.recover_run()? else {
            return Ok(
                given.map(|checkpoint| Resume { checkpoint, source: ResumeSource::OtherRun })
            );
        };
        let cx = &mut self.engine.cx;
        let run_dir = cx.files.directory.ensure()?.display();
        if !cx.options.enable_checkpointing {
            return Err(config_error!(
                "{run_dir} holds a run, and `enable_checkpointing` is false: choose another run directory"
            ));
        }
        let origin: Option<String> = checkpoint.get_resume_child().get("origin")?;
        if given.is_some_and(|given| {
            given.checksum != checkpoint.checksum && Some(given.checksum) != origin
        }) {
            return Err(config_error!(
                "{run_dir} holds a run that did not start from `ckpt_path`: choose a new run directory, \
                 or omit `ckpt_path` to resume that run"
            ));
        }
        Ok(Some(Resume {
            checkpoint,
            source: last_error.map_or(ResumeSource::Last, ResumeSource::Previous),
        }))
    }

    /// Locks the given run directory of a fit, and reads its recovery checkpoint.
    fn recover_run(&mut self) -> Result<Option<(Checkpoint<B>, Option<String>)>> {
        let cx = &mut self.engine.cx;
        let (options, directory) = (&cx.options, &mut cx.files.directory);
        if cx.entry_point != Stage::Fit || directory.path().is_none() || options.fast_dev_run > 0 {
            return Ok(None);
        }
        let outputs = [
            (ownership::CONFIG_FILE, self.spec.config.is_some()),
            ("metrics.csv", options.logger),
            ("report.html", options.logger),
            ("hooks.txt", options.trace_hooks),
        ];
        let names = outputs.iter().filter_map(|(name, is_written)| is_written.then_some(*name));
        directory.check_unused(&Vec::from_iter(names))?;
        directory.lock()?;
        let recovered = directory.recover()?;
        if recovered.is_none() {
            directory.start_run(options.enable_checkpointing)?;
        }
        Ok(recovered)
    }

    /// Sends the run directory and the checkpoint of rank 0 to all ranks.
    fn broadcast_start(&mut self, start: Option<Resume<B>>) -> Result<Option<Resume<B>>> {
        let cx = &mut self.engine.cx;
        if cx.world_size() == 1 {
            return Ok(start);
        }
        if cx.rank() == 0 && cx.writes_run_files() {
            cx.run_dir()?;
        }
        let (checkpoint, source) = start.map(|start| (start.checkpoint, start.source)).unzip();
        let local = (cx.existing_run_dir().map(ToOwned::to_owned), source);
        let (run_dir, source) = cx.channel.broadcast_from_rank_zero(Topic::SetUp, &local)?;
        if cx.rank() > 0 {
            cx.files.directory = RunDirectory::new(&cx.options.default_root_dir, run_dir);
        }
        let checkpoint = broadcast_checkpoint(&cx.channel, checkpoint)?;
        Ok(checkpoint.zip(source).map(|(checkpoint, source)| Resume { checkpoint, source }))
    }
}
