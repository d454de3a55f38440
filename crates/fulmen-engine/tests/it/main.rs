//! Tests of the engine on a fake backend, which reach the logic for GPUs and ranks without either.

mod deferred_reads;
mod fake;
mod graph_capture;
mod ranks;
mod resume;
