//! Replays a resumed loop up to its checkpoint.
//!
//! The loop runs again from the start, while each cursor call returns the result that the
//! checkpoint records for it. The call at which the checkpoint was created restores all state.

use super::Run;
use super::resume::ResumeSource;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, Progress, ResumeState, SafePointKind};
use crate::optimization::TrainingAdapter;
use anyhow::{Context, Error, Result, anyhow};
use std::collections::BTreeSet;
use std::mem;

pub(super) struct Seek<B: Backend> {
    pub checkpoint: Checkpoint<B>,
    pub source: ResumeSource,
    pub state: ResumeState<B>,
    /// The replayed cursor calls with their scope depth. A loop enters each only once.
    pub replayed_calls: BTreeSet<(usize, String)>,
    pub are_loaders_restored: bool,
}

impl<B: TrainingAdapter> Run<'_, B> {
    /// The progress of the scope that the loop is in, which during a seek may be an outer one.
    pub(super) fn get_scope_progress(&self) -> &Progress {
        let frame = self.scopes.frames.get(self.engine.cx.position.scope.len());
        frame.map_or(&self.engine.cx.progress, |frame| &frame.progress)
    }

    pub(super) fn create_seek_error(&self) -> Error {
        anyhow!(
            "the loop did not reach the position of its checkpoint: it must be the same loop, and the \
             values that determine its control flow must be stored with `run.saved` and `run.set`"
        )
    }

    /// Restores the random numbers of a cursor call, and returns whether this is its first replay.
    fn replay_call(&mut self, call: &str, tick: u64) -> bool {
        let seed = self.engine.cx.derive_seed(self.get_scope_progress().stream, tick, 0);
        self.engine.cx.reseed(seed);
        let key = (self.engine.cx.position.scope.len(), call.to_owned());
        self.resume.seek.as_mut().is_some_and(|seek| seek.replayed_calls.insert(key))
    }

    pub(super) fn replay_epoch(&mut self) -> Result<bool> {
        let epoch_tick = self.get_scope_progress().epoch_tick;
        match epoch_tick {
            Some(tick) if self.replay_call("epoch", tick) => Ok(true),
            Some(_) => Err(self.create_seek_error()),
            None => Ok(false),
        }
    }

    pub(super) fn replay_index(&mut self, key: &str) -> Option<usize> {
        let index_loop =
            self.get_scope_progress().index_loops.iter().find(|found| found.key == key)?;
        let (index, tick) = (index_loop.index, index_loop.tick);
        self.replay_call(&format!("index {key}"), tick).then_some(index)
    }

    /// Fetches the batch that the loop held, at the position of its first fetch.
    pub(super) fn replay_batch(&mut self) -> Result<Option<Box<B::Batch>>> {
        let batch_tick = self.get_scope_progress().batch_tick;
        let Some(tick) = batch_tick.filter(|tick| self.replay_call("batch", *tick)) else {
            return Ok(None);
        };
        let mut seek = self.resume.seek.take().context("no resume is in progress")?;
        self.restore_loaders_once(&mut seek)?;
        self.restore_task_and_data(&seek.checkpoint)?;
        self.resume.seek = Some(seek);
        let cx = &mut self.engine.cx;
        let stored = cx.progress.clone();
        cx.progress.epoch_batch_count = stored.epoch_batch_count.saturating_sub(1);
        (cx.progress.tick, cx.position.call_index) = (tick, 0);
        let batch = self.fetch_training_batch();
        self.engine.cx.progress = stored;
        batch
    }

    fn restore_loaders_once(&mut self, seek: &mut Seek<B>) -> Result<()> {
        match mem::replace(&mut seek.are_loaders_restored, true) {
            true => Ok(()),
            false => self.restore_loaders(&seek.state.loaders),
        }
    }

    /// Ends the seek and returns true if the checkpoint was created at this call.
    pub(super) fn try_finish_seek(&mut self, kind: &SafePointKind) -> Result<bool> {
        let is_in_scope = self.engine.cx.position.scope.len() == self.scopes.frames.len();
        let is_target = |seek: &mut Seek<B>| is_in_scope && seek.state.position.safe_point == *kind;
        let Some(mut seek) = self.resume.seek.take_if(is_target) else { return Ok(false) };
        self.restore_loaders_once(&mut seek)?;
        self.finish_resume(seek).map(|()| true)
    }
}
