//! The cluster environment, and the control messages through which ranks agree.

pub mod cluster;
mod control_messages;
mod rank_states;
mod shard;

pub use control_messages::{Call, Communicator, ControlChannel, Message, Topic};
pub use shard::{Shard, World, split_range};

pub(crate) use control_messages::check_topics;
pub(crate) use rank_states::{all_gather_rank_states, broadcast_checkpoint, select_rank_state};
