//! Tests of the `fulmen` binary, as a user runs it, and of programs built on `Cli`.

mod changed_runs;
mod completions;
mod config;
mod data;
mod evaluation;
mod file_safety;
mod fuzz;
mod hub;
mod images;
mod init_weights;
mod kills;
mod leakage;
mod own_program;
mod pretrained;
mod probes;
mod pytorch;
mod runs;
mod schedulers;
mod shell;
mod stored_readers;
mod stored_runs;
mod table;
mod targets;
mod template;
mod tools;
