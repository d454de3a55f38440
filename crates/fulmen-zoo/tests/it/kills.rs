//! Signal handling and crash recovery of `fulmen fit` subprocesses.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fulmen::rand::{RngExt, SeedableRng};

use crate::shell::Shell;

const SIGNALS: [(&str, i32); 4] = [("KILL", 9), ("TERM", 15), ("INT", 2), ("USR1", 10)];
const POLL_INTERVAL: Duration = Duration::from_micros(500);
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Enables every stateful or randomized component.
const CONFIG: &str = "
trainer:
  accelerator: cpu
  num_threads: 2
  max_epochs: 40
  accumulate_grad_batches: 2
  val_check_interval: 5
  log_every_n_steps: 1
  save_every: 4 steps
  callbacks:
    - {class_path: EarlyStopping, init_args: {monitor: val_loss, patience: 12, min_delta: 0.5}}
    - {class_path: ModelCheckpoint, init_args: {monitor: val_loss, save_top_k: 2}}
model: {class_path: Cnn, init_args: {channels: [4], hidden: 16, dropout: 0.3}}
data:
  class_path: Idx
  init_args: {path: ., batch_size: 8, num_workers: 2, val_fraction: 0.3, augment: [{random_crop: 1}, flip]}
optimizer: {class_path: AdamW}
lr_scheduler: {class_path: OneCycleLR, init_args: {max_lr: 0.01}}
";

/// Writes the config and 190 noisy images whose brightness depends on their class.
fn create_run_fixture() -> Shell {
    let (shell, mut rng) = (Shell::new(), fulmen::Rng::seed_from_u64(0));
    let labels: Vec<u8> = (0..190).map(|_| rng.random_range(0..3)).collect();
    let pixels = labels.iter().flat_map(|label| [*label; 64]);
    let pixels: Vec<u8> = pixels.map(|label| label * 20 + rng.random_range(0..200)).collect();
    let header = [0, 0, 8, 3, 0, 0, 0, 190, 0, 0, 0, 8, 0, 0, 0, 8];
    shell.write("train-images-idx3-ubyte", [&header, &pixels[..]].concat());
    shell.write("train-labels-idx1-ubyte", [&[0, 0, 8, 1, 0, 0, 0, 190], &labels[..]].concat());
    shell.write("run.yaml", CONFIG);
    shell
}

/// A `fit` subprocess. It is killed on drop, so a failed test does not leak it.
struct FitProcess(Child);

impl FitProcess {
    fn spawn(shell: &Shell, command_line: &str) -> Self {
        Self(shell.command(command_line).stderr(Stdio::null()).spawn().unwrap())
    }

    fn try_wait(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    /// Polls until `condition` holds or the process exits. Panics after [`WAIT_TIMEOUT`].
    #[track_caller]
    fn wait_until(&mut self, description: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !condition() && self.try_wait().is_none() {
            assert!(
                Instant::now() < deadline,
                "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
            );
            sleep(POLL_INTERVAL);
        }
    }

    fn send_signal(&mut self, signal: &str) {
        if self.try_wait().is_some() {
            return;
        }
        if signal == "KILL" {
            return self.0.kill().unwrap();
        }
        let kill_command = format!("kill -{signal} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill_command]).status().unwrap().success());
    }

    #[track_caller]
    fn wait(&mut self) -> ExitStatus {
        self.wait_until("the process to exit", || false);
        self.0.wait().unwrap()
    }
}

impl Drop for FitProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Reads `metrics.csv` and every checkpoint except `previous.safetensors`, keyed by file name.
fn read_artifacts(shell: &Shell, run_dir: &str) -> BTreeMap<String, Vec<u8>> {
    let files = fs::read_dir(shell.path(run_dir).join("checkpoints"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let files = files
        .filter(|path| !path.ends_with("previous.safetensors"))
        .chain([shell.path(run_dir).join("metrics.csv")]);
    files
        .map(|path| {
            (path.file_name().unwrap().to_string_lossy().into_owned(), fs::read(path).unwrap())
        })
        .collect()
}

#[track_caller]
fn assert_artifacts_equal(shell: &Shell, run_dir: &str, expected: &BTreeMap<String, Vec<u8>>) {
    let actual = read_artifacts(shell, run_dir);
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()), "{run_dir}");
    expected
        .iter()
        .for_each(|(name, bytes)| assert!(actual[name] == *bytes, "{run_dir}: {name} differs"));
}

/// `FULMEN_KILLS` overrides the number of interrupted runs (default 8).
#[test]
fn resume_after_kill_at_random_time_is_bit_exact() {
    let kill_count: usize = std::env::var("FULMEN_KILLS").map_or(8, |count| count.parse().unwrap());
    let shell = create_run_fixture();
    let stderr = shell.run_ok("fit --config run.yaml --run_dir uninterrupted").err;
    assert!(stderr.contains("did not improve"), "{stderr}");
    let expected = read_artifacts(&shell, "uninterrupted");

    let mut rng = fulmen::Rng::seed_from_u64(1);
    let mut counts_by_signal = BTreeMap::new();
    for trial in 0.. {
        let interrupted_count: usize = counts_by_signal.values().sum();
        if interrupted_count == kill_count {
            break;
        }
        assert!(
            trial < 20 * kill_count,
            "only {interrupted_count} of {trial} runs were interrupted, expected {kill_count}"
        );
        // Half of the signals are SIGKILL, which allows no cleanup.
        let (signal, signal_number) = SIGNALS[[0, 1, 0, 2, 0, 3][interrupted_count % 6]];
        let run_dir = format!("{trial}-{signal}");
        let (fit_command, log_path) = (
            format!("fit --config run.yaml --run_dir {run_dir}"),
            shell.path(&run_dir).join("metrics.csv"),
        );
        let min_log_bytes =
            rng.random_range(0..expected["metrics.csv"].len() as u64 + 40).saturating_sub(40);
        let mut process = FitProcess::spawn(&shell, &fit_command);
        process.wait_until("metrics.csv to reach the target size", || {
            shell.path(&run_dir).exists()
                && fs::metadata(&log_path).map_or(0, |metadata| metadata.len()) >= min_log_bytes
        });
        sleep(Duration::from_micros(rng.random_range(0..8000)));
        process.send_signal(signal);
        let status = process.wait();
        if status.success() {
            continue;
        }
        // Outside the training loop there is nothing to save, so the default signal action applies.
        assert!(
            status.code() == Some(128 + signal_number) || status.signal() == Some(signal_number),
            "{run_dir}: {status}"
        );
        *counts_by_signal.entry(signal).or_insert(0) += 1;
        shell.run_ok(&fit_command);
        assert_artifacts_equal(&shell, &run_dir, &expected);
        fs::remove_dir_all(shell.path(&run_dir)).unwrap();
    }
    println!("Bit-exact resumes by signal: {counts_by_signal:?}");
}

fn read_hook_trace(shell: &Shell, run_dir: &str) -> String {
    fs::read_to_string(shell.path(run_dir).join("hooks.txt")).unwrap_or_default()
}

#[test]
fn signal_during_validation_saves_immediately_and_resume_repeats_validation() {
    let shell = Shell::new();
    shell.write("book.txt", "Many words make a long validation. ".repeat(400));
    let format_fit_command = |run_dir: &str| {
        format!(
            "fit --run_dir {run_dir} --model Gpt --model.layers 1 --model.width 8 --data Text --data.path book.txt \
             --data.context 4 --data.batch_size 1 --data.val_fraction 0.5 --trainer.max_epochs 1 \
             --trainer.limit_train_batches 3 --trainer.num_sanity_val_steps 0 --trainer.trace_hooks true"
        )
    };
    shell.run_ok(&format_fit_command("uninterrupted"));
    let expected = read_artifacts(&shell, "uninterrupted");
    for (signal, signal_number) in &SIGNALS[1..] {
        let mut process = FitProcess::spawn(&shell, &format_fit_command(signal));
        process.wait_until("`validation_step`", || {
            read_hook_trace(&shell, signal).contains("validation_step")
        });
        process.send_signal(signal);
        assert_eq!(process.wait().code(), Some(128 + signal_number));
        let trace = read_hook_trace(&shell, signal);
        assert!(
            !trace.contains("on_validation_end") && trace.ends_with("on_exception\nteardown\n")
        );
        assert_eq!(shell.read_last_checkpoint(signal).global_step().unwrap(), 3);
    }
    shell.run_ok(&format_fit_command("TERM"));
    assert_artifacts_equal(&shell, "TERM", &expected);
}

#[test]
fn run_directory_is_locked_and_second_sigint_aborts_a_blocked_save() {
    let shell = Shell::new();
    // Opening a FIFO without a reader blocks forever, which simulates a hung file server.
    fs::create_dir_all(shell.path("run/checkpoints")).unwrap();
    let fifo_path = shell.path("run/checkpoints/.last.safetensors.tmp");
    assert!(Command::new("mkfifo").arg(fifo_path).status().unwrap().success());
    let fit_command = "fit --run_dir run --trainer.max_epochs -1 --trainer.trace_hooks true --trainer.limit_val_batches 0";
    let mut process = FitProcess::spawn(&shell, fit_command);
    process
        .wait_until("`training_step`", || read_hook_trace(&shell, "run").contains("training_step"));
    shell.assert_fails(fit_command, 1, &["another fit is running"]);

    process.send_signal("INT");
    process.wait_until("`on_save_checkpoint`", || {
        read_hook_trace(&shell, "run").contains("on_save_checkpoint")
    });
    assert_eq!(process.try_wait(), None);
    process.send_signal("INT");
    assert_eq!(process.wait().code(), Some(130));
}
