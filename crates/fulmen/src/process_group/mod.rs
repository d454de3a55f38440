//! The processes of a distributed run: launch, rendezvous, c10d collectives and failure detection.

pub(crate) mod buckets;
mod group;
pub(crate) mod launch;
mod membership;
mod tensor_backend;
mod watchdog;
mod worker_group;

pub use group::{Group, Pending};
pub(crate) use membership::Membership;
