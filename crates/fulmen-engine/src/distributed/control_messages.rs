//! All communication except gradients and weights. Each message carries the sender's position in
//! the run, so diverging ranks get an error instead of a deadlock or mismatched values, and a rank
//! with an empty batch skips the collectives of that step.

use super::shard::World;
use crate::base::{Interrupted, RankFailure, exit_status};
use anyhow::{Context, Error, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;

/// A message of up to this size, with its header, takes one all-gather. A longer one takes two.
const SLOT_BYTES: usize = 1024;
/// The position of a call outside any batch.
const OUTSIDE_BATCHES: u64 = u64::MAX;
/// The position of `all_ranks_run_backward`. It sorts after every batch, so that the other ranks'
/// calls within the batch are served first and cannot be mismatched with it.
const BACKWARD_POSITION: u64 = OUTSIDE_BATCHES - 1;

/// The transport between ranks.
pub trait Communicator: Send + Sync {
    /// This process's position.
    fn world(&self) -> World;
    /// Returns the concatenated `bytes` of all ranks, which all pass the same length.
    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<u8>>;
    /// Overwrites `bytes` with those of rank 0. All ranks pass the same length.
    fn broadcast_bytes(&self, bytes: &mut [u8]) -> Result<()>;
    /// Returns an error if another rank has failed.
    fn check_health(&self) -> Result<()>;
    /// Informs the other ranks of a failure.
    fn report_failure(&self, failure: RankFailure);
    /// The value of the latest [`set_batch_position`](Self::set_batch_position).
    fn batch_position(&self) -> Option<u64>;
    /// Records which batch is running, if any. Earlier batches have lower positions.
    fn set_batch_position(&self, position: Option<u64>);
}

/// The operation for which a rank sends a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// A collective from a hook or a layer, and the position of the running batch.
    Call(Call, u64),
    /// The set-up of a call of the trainer.
    SetUp,
    /// The comparison of loader settings.
    Loaders,
    /// The test for the end of a stream.
    NextBatch,
    /// A step of the optimizer with this index.
    Update(usize),
    /// The end of an accumulation window.
    WindowEnd,
    /// The reduction of metrics or outputs.
    Metrics,
    /// A safe point.
    SafePoint,
    /// Saving or loading a checkpoint.
    Checkpoint,
    /// The end of an evaluation.
    EvaluationEnd,
    /// The end of a training.
    TrainingEnd,
    /// The end of a call of the trainer.
    End,
}

/// A collective that user code can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// A barrier.
    Barrier,
    /// A broadcast.
    Broadcast,
    /// An all-gather.
    Gather,
    /// The forward pass of a synchronized batch norm.
    Statistics,
    /// Its backward pass.
    StatisticsGradient,
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Call(Call::Barrier, _) => "calls `barrier`",
            Self::Call(Call::Broadcast, _) => "calls `broadcast`",
            Self::Call(Call::Gather, _) => "calls `gather`",
            Self::Call(Call::Statistics, _) => "runs a SyncBatchNorm forward",
            Self::Call(Call::StatisticsGradient, _) => "runs a SyncBatchNorm backward",
            Self::SetUp => "sets up the run",
            Self::Loaders => "creates its loaders",
            Self::NextBatch => "fetches a batch",
            Self::Update(index) => return write!(f, "updates optimizer {index}"),
            Self::WindowEnd => "ends a training step",
            Self::Metrics => "reduces metrics",
            Self::SafePoint => "advances its loop",
            Self::Checkpoint => "saves or loads a checkpoint",
            Self::EvaluationEnd => "ends an evaluation",
            Self::TrainingEnd => "ends the training",
            Self::End => "ends the run",
        })
    }
}

/// One rank's message.
pub struct Message {
    /// The sender.
    pub rank: usize,
    /// The sender's operation.
    pub topic: Topic,
    /// The payload.
    pub bytes: Vec<u8>,
}

impl Message {
    /// Deserializes the payload.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        ciborium::from_reader(&self.bytes[..])
            .with_context(|| format!("rank {} sent a value of a different type", self.rank))
    }
}

pub(super) fn encode_value<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)?;
    Ok(bytes)
}

/// Fails if one message has `topic` and another has a different one that is not allowed.
pub(crate) fn check_topics(
    messages: &[Message],
    topic: Topic,
    is_allowed: impl Fn(Topic) -> bool,
) -> Result<()> {
    let expected = messages.iter().find(|message| message.topic == topic);
    let unexpected = messages.iter().find(|other| other.topic != topic && !is_allowed(other.topic));
    expected.zip(unexpected).map_or(Ok(()), |(a, b)| Err(create_mismatch_error(a, b)))
}

fn create_mismatch_error(a: &Message, b: &Message) -> Error {
    let advice = match (a.topic, b.topic) {
        (Topic::Update(_), Topic::Update(_)) => {
            "Call `cx.optimize` in the same order on all ranks, with a loss of weight 0 on a rank that has none"
        }
        _ => "Every rank must make the same calls, with the same options, in the same order",
    };
    anyhow!(
        "collective mismatch: rank {} {}, while rank {} {}. {advice}",
        a.rank,
        a.topic,
        b.rank,
        b.topic
    )
}

/// Exchanges one message with every rank.
fn all_gather_once(link: &dyn Communicator, topic: Topic, bytes: &[u8]) -> Result<Vec<Message>> {
    let mut local = encode_value(&(topic, bytes.len()))?;
    local.extend_from_slice(bytes);
    local.resize(local.len().max(SLOT_BYTES), 0);
    let (mut gathered, mut width) = (link.all_gather_bytes(&local[..SLOT_BYTES])?, SLOT_BYTES);
    let mut headers = Vec::new();
    for mut slot in gathered.chunks(SLOT_BYTES) {
        let (topic, length): (Topic, usize) = ciborium::from_reader(&mut slot)?;
        let start = SLOT_BYTES - slot.len();
        width = width.max(start + length);
        headers.push((topic, start..start + length));
    }
    if width > SLOT_BYTES {
        local.resize(width, 0);
        gathered = link.all_gather_bytes(&local)?;
    }
    let rows = headers.into_iter().zip(gathered.chunks(width)).enumerate();
    Ok(rows
        .map(|(rank, ((topic, range), row))| Message { rank, topic, bytes: row[range].into() })
        .collect())
}

/// The control messages of a run. Without a communicator, each collective returns its input.
#[derive(Clone, Default)]
pub struct ControlChannel(Option<Arc<dyn Communicator>>);

impl ControlChannel {
    /// A channel over `communicator`.
    pub fn new(communicator: Arc<dyn Communicator>) -> Self {
        Self(Some(communicator))
    }

    /// Whether there is a communicator, which a run with one rank can also have.
    #[inline]
    pub fn is_distributed(&self) -> bool {
        self.0.is_some()
    }

    /// This process's position.
    #[inline]
    pub fn world(&self) -> World {
        self.0.as_ref().map_or(World::new(0, 0, 1), |link| link.world())
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.world().rank
    }

    #[inline]
    pub(crate) fn set_batch_position(&self, position: Option<u64>) {
        self.0.as_ref().inspect(|link| link.set_batch_position(position));
    }

    pub(crate) fn check_health(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |link| link.check_health())
    }

    /// Informs the other ranks of this rank's error, unless it is a signal, which all have seen.
    pub fn report_error(&self, error: &Error) {
        if let Some(link) = self.0.as_ref().filter(|_| !error.is::<Interrupted>()) {
            let cause = format!("{error:#}");
            link.report_failure(RankFailure::new(self.rank(), cause, exit_status(error)));
        }
    }

    /// Repeats the all-gather until this rank's `topic` is the earliest. A [`Topic::Call`] gets the
    /// messages of the ranks that made the same call; any other topic gets all messages.
    fn all_gather_messages(&self, topic: Topic, bytes: Vec<u8>) -> Result<Vec<Message>> {
        let Some(link) = &self.0 else { return Ok(vec![Message { rank: 0, topic, bytes }]) };
        let get_position = |topic| match topic {
            Topic::Call(_, position) => Some(position),
            _ => None,
        };
        loop {
            let mut messages = all_gather_once(&**link, topic, &bytes)?;
            let topics = messages.iter().map(|message| message.topic);
            let calls = topics.filter_map(|topic| Some((get_position(topic)?, topic)));
            let Some((earliest, call)) = calls.min_by_key(|(position, _)| *position) else {
                return Ok(messages);
            };
            check_topics(&messages, call, |other| {
                earliest != OUTSIDE_BATCHES && get_position(other) != Some(earliest)
            })?;
            if topic == call {
                messages.retain(|message| message.topic == call);
                return Ok(messages);
            }
        }
    }

    /// Returns the messages of all ranks that make `call` in the running batch.
    pub fn all_gather_call_bytes(&self, call: Call, bytes: Vec<u8>) -> Result<Vec<Message>> {
        let position = self.0.as_ref().and_then(|link| link.batch_position());
        self.all_gather_messages(Topic::Call(call, position.unwrap_or(OUTSIDE_BATCHES)), bytes)
    }

    /// Whether every rank is about to run a backward pass. Only those ranks call this, and the
    /// others answer it from the control message in which they are waiting.
    pub fn all_ranks_run_backward(&self) -> Result<bool> {
        let topic = Topic::Call(Call::Barrier, BACKWARD_POSITION);
        Ok(self.all_gather_messages(topic, Vec::new())?.len() == self.world().size)
    }

    /// [`all_gather_call_bytes`](Self::all_gather_call_bytes) for a serializable value.
    pub fn all_gather_call(&self, call: Call, value: &impl Serialize) -> Result<Vec<Message>> {
        self.all_gather_call_bytes(call, encode_value(value)?)
    }

    /// Returns the messages of all ranks, whose topics may differ.
    pub(crate) fn all_gather_unchecked(
        &self,
        topic: Topic,
        value: &impl Serialize,
    ) -> Result<Vec<Message>> {
        self.all_gather_messages(topic, encode_value(value)?)
    }

    /// Returns the messages of all ranks, and fails unless all are at `topic`.
    pub fn all_gather_checked_bytes(&self, topic: Topic, bytes: Vec<u8>) -> Result<Vec<Message>> {
        let messages = self.all_gather_messages(topic, bytes)?;
        check_topics(&messages, topic, |_| false).map(|()| messages)
    }

    /// Returns the value of each rank, and fails unless all are at `topic`.
    pub fn all_gather_checked<T: Serialize + DeserializeOwned>(
        &self,
        topic: Topic,
        value: &T,
    ) -> Result<Vec<T>> {
        let messages = self.all_gather_checked_bytes(topic, encode_value(value)?)?;
        messages.iter().map(Message::decode).collect()
    }

    /// Waits until all ranks are at `topic`.
    pub fn barrier(&self, topic: Topic) -> Result<()> {
        self.all_gather_checked_bytes(topic, Vec::new()).map(drop)
    }

    /// Returns the value of rank 0.
    pub fn broadcast_from_rank_zero<T: Serialize + DeserializeOwned>(
        &self,
        topic: Topic,
        value: &T,
    ) -> Result<T> {
        let bytes = if self.rank() == 0 { encode_value(value)? } else { Vec::new() };
        self.all_gather_checked_bytes(topic, bytes)?[0].decode()
    }

    /// Returns the bytes of rank 0. A large payload is sent once, not gathered.
    pub(super) fn broadcast_large(&self, topic: Topic, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let length = self.broadcast_from_rank_zero(topic, &bytes.len())?;
        if let Some(link) = self.0.as_ref().filter(|_| length > 0) {
            bytes.resize(length, 0);
            link.broadcast_bytes(&mut bytes)?;
        }
        Ok(bytes)
    }
}
