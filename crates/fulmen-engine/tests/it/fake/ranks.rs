//! Ranks as threads that communicate over channels.

use super::backend::Fake;
use super::device::Tensor;
use super::model::{MomentumSgd, Regression};
use anyhow::{Context, Result};
use fulmen_engine::backend::{Parameter, Reduction, Strategy};
use fulmen_engine::base::RankFailure;
use fulmen_engine::distributed::{Communicator, World};
use fulmen_engine::hooks::HookSet;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Turns a deadlock into a test failure.
const TIMEOUT: Duration = Duration::from_secs(60);

type Packet = Result<Vec<u8>, RankFailure>;

pub struct ThreadCommunicator {
    world: World,
    senders: Vec<Sender<Packet>>,
    receivers: Mutex<Vec<Receiver<Packet>>>,
    batch_position: Mutex<Option<u64>>,
}

/// Calls `body` on one thread per rank, and returns the results in rank order.
pub fn run_on_ranks<R: Send>(
    world_size: usize,
    body: impl Fn(Arc<ThreadCommunicator>) -> R + Sync,
) -> Vec<R> {
    let mut senders = vec![Vec::new(); world_size];
    let mut connect_rank = |_| {
        let receivers = senders.iter_mut().map(|outgoing| {
            let (sender, receiver) = channel();
            outgoing.push(sender);
            receiver
        });
        Mutex::new(receivers.collect())
    };
    let receivers = Vec::from_iter((0..world_size).map(&mut connect_rank));
    let endpoints = senders.into_iter().zip(receivers).enumerate();
    let communicators = Vec::from_iter(endpoints.map(|(rank, (senders, receivers))| {
        let (world, batch_position) = (World::new(rank, rank, world_size), Mutex::default());
        Arc::new(ThreadCommunicator { world, senders, receivers, batch_position })
    }));
    std::thread::scope(|scope| {
        let threads = communicators.iter().map(|link| scope.spawn(|| body(link.clone())));
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

impl ThreadCommunicator {
    fn send_to_all(&self, packet: Packet) {
        self.senders.iter().for_each(|sender| sender.send(packet.clone()).unwrap());
    }

    fn all_gather_scalar(&self, value: f64) -> Result<Vec<f64>> {
        let bytes = self.all_gather_bytes(&value.to_le_bytes())?;
        Ok(bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect())
    }
}

impl Communicator for ThreadCommunicator {
    fn world(&self) -> World {
        self.world
    }

    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.send_to_all(Ok(bytes.to_vec()));
        let mut gathered = Vec::new();
        for receiver in self.receivers.lock().unwrap().iter() {
            let part = receiver.recv_timeout(TIMEOUT).context("deadlock")??;
            assert_eq!(part.len(), bytes.len(), "the ranks passed different lengths");
            gathered.extend(part);
        }
        Ok(gathered)
    }

    fn broadcast_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let gathered = self.all_gather_bytes(bytes)?;
        bytes.copy_from_slice(&gathered[..bytes.len()]);
        Ok(())
    }

    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    fn report_failure(&self, failure: RankFailure) {
        self.send_to_all(Err(failure));
    }

    fn batch_position(&self) -> Option<u64> {
        *self.batch_position.lock().unwrap()
    }

    fn set_batch_position(&self, position: Option<u64>) {
        *self.batch_position.lock().unwrap() = position;
    }
}

pub struct MeanStrategy(pub Option<Arc<ThreadCommunicator>>);

impl MeanStrategy {
    fn all_gather_scalar(&self, value: f64) -> Result<Vec<f64>> {
        self.0.as_ref().map_or(Ok(vec![value]), |link| link.all_gather_scalar(value))
    }
}

impl Strategy<Fake> for MeanStrategy {
    fn name(&self) -> &str {
        "mean"
    }

    fn overridden_hooks(&self) -> HookSet {
        HookSet::of(&[])
    }

    fn divides_batch_size(&self) -> bool {
        true
    }

    fn wrap_optimizer(
        &mut self,
        optimizer: Box<MomentumSgd>,
        _: &Regression,
    ) -> Result<Box<MomentumSgd>> {
        Ok(optimizer)
    }

    fn prepare_backward(&mut self, _: f64) {}

    fn all_reduce_gradients(
        &mut self,
        optimizer: &mut MomentumSgd,
        reduction: &Reduction,
    ) -> Result<()> {
        let terms = self.all_gather_scalar(optimizer.read_gradient() * reduction.factor)?;
        let mean = terms.iter().sum::<f64>() / reduction.total_weight;
        optimizer.parameter.set_gradient(Some(&Tensor::new(vec![mean])));
        Ok(())
    }

    fn broadcast_weights(&mut self, task: &Regression) -> Result<()> {
        let weights = self.all_gather_scalar(task.weight.value.to_scalar())?;
        task.weight.value.set_values(vec![weights[0]]);
        Ok(())
    }

    fn broadcast_buffers(&mut self, _: &Regression, _: usize) -> Result<()> {
        Ok(())
    }
}
