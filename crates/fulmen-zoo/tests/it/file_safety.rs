//! No command overwrites an input, loses work or leaks a credential.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use fulmen::nn::weights;
use fulmen::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::shell::{Shell, encode_npy};

const SHORT_FIT: &str = "fit --model.hidden=[] --trainer.max_steps 2";

/// `command` with `wrapper` and its arguments in front.
fn wrap_command(wrapper: &[&str], command: &Command) -> Command {
    let mut wrapped = Command::new(wrapper[0]);
    wrapped.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    wrapped.current_dir(command.get_current_dir().unwrap()).env("OMP_NUM_THREADS", "1");
    wrapped
}

#[test]
fn outputs_never_replace_inputs_or_run_files() {
    let shell = Shell::from_fixture("mlp");
    shell.write("extra.yaml", "trainer: {enable_progress_bar: false}");
    shell.run_ok(
        "fit --run_dir r --data Npz --data.path data.npz --model.hidden=[16,12] \
              --init_weights init.safetensors --trainer.max_steps 1",
    );
    symlink("data.npz", shell.path("symbolic")).unwrap();
    fs::hard_link(shell.path("data.npz"), shell.path("hard")).unwrap();
    fs::copy(shell.path("data.npz"), shell.path("other.npz")).unwrap();
    fs::copy(shell.path("r/checkpoints/last.safetensors"), shell.path("copy.safetensors")).unwrap();
    for (command, path, cause) in [
        ("predict --run_dir r", "symbolic", "input file"),
        ("predict --run_dir r", "hard", "input file"),
        ("predict --run_dir r --data.path other.npz", "r/../data.npz", "input file"),
        ("predict --run_dir r -c extra.yaml", "extra.yaml", "input file"),
        ("predict --run_dir r", "copy.safetensors", "a checkpoint"),
        ("predict --run_dir r", "r/config.yaml", "part of the run"),
        ("export --run_dir r", "init.safetensors", "input file"),
        ("lr-find --run_dir r", "data.npz", "not an earlier output"),
        ("report r", "data.npz", "not an earlier output"),
    ] {
        let expected = fs::read(shell.path(path)).unwrap();
        shell.assert_fails(&format!("{command} --output {path}"), 2, &["cannot replace", cause]);
        assert!(fs::read(shell.path(path)).unwrap() == expected, "{command} changed {path}");
    }
    shell.write("new.npy", encode_npy(&[1, 8, 8], [0f32; 64]));
    for _ in 0..2 {
        shell.run_ok("predict --run_dir r --data.predict_path new.npy --output r/out.csv");
        shell.run_ok("export --run_dir r --output r/exported");
        shell.run_ok("report r --output r/page.html");
    }
}

#[test]
fn output_in_input_directory_replaces_only_earlier_predictions() {
    let shell = Shell::from_fixture("cnn");
    shell.run_ok(&format!("{SHORT_FIT} --run_dir r --data Idx --data.path ."));
    let image_file = "train-images-idx3-ubyte.gz";
    shell.write("new.npy", encode_npy(&[1, 8, 8], [0u8; 8 * 8]));
    let predict = "predict --run_dir r --data.predict_path new.npy --output";
    shell.assert_fails(&format!("{predict} {image_file}"), 2, &["cannot replace"]);
    for _ in 0..2 {
        assert_eq!(shell.run_json(&format!("{predict} out.csv"))["rows"], 1);
    }
}

#[test]
fn user_config_in_run_directory_is_preserved() {
    let shell = Shell::new();
    shell.write("new/config.yaml", "model: {hidden: []}  # comment");
    shell.assert_fails("fit --run_dir new", 2, &["config.yaml", "`run_dir`"]);
    assert_eq!(shell.read("new/config.yaml"), "model: {hidden: []}  # comment");

    shell.run_ok(&format!("{SHORT_FIT} --run_dir r"));
    shell.run_ok("fit --run_dir r --trainer.max_steps 3");
    assert!(!shell.path("r/config.yaml.old").exists());
    let edited = shell.read("r/config.yaml").replace("max_steps: 3", "max_steps: 4  # comment");
    shell.write("r/config.yaml", &edited);
    shell.write("r/report.html", "user data");
    shell.run_ok("fit --run_dir r");
    assert_eq!(shell.read_last_checkpoint("r").global_step().unwrap(), 4);
    assert_eq!(
        [shell.read("r/config.yaml.old"), shell.read("r/report.html")],
        [&edited, "user data"]
    );
}

#[test]
fn sighup_saves_unless_under_nohup() {
    let shell = Shell::new();
    for (wrapper, run_dir, expected_status) in
        [(&["env", "--default-signal=HUP"][..], "hangup", 129), (&["nohup"], "ignored", 143)]
    {
        let fit = format!(
            "fit --run_dir {run_dir} --model.hidden=[] --trainer.max_epochs -1 \
             --trainer.limit_val_batches 0 --trainer.log_every_n_steps 1"
        );
        let mut command = wrap_command(wrapper, &shell.command(&fit));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let log = shell.path(run_dir).join("metrics.csv");
        let get_log_size = || fs::metadata(&log).map_or(0, |metadata| metadata.len());
        let deadline = Instant::now() + Duration::from_secs(120);
        // Each signal is sent after more steps have been logged, unless the process has exited.
        for signal in ["-HUP", "-TERM", "-KILL"] {
            let size = if signal == "-KILL" { u64::MAX } else { get_log_size() + 2000 };
            let mut is_running = || child.try_wait().unwrap().is_none();
            while is_running() && get_log_size() < size && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            if is_running() {
                let kill = format!("kill {signal} {}", child.id());
                assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            }
        }
        assert_eq!(child.wait().unwrap().code(), Some(expected_status));
        assert!(shell.read_last_checkpoint(run_dir).global_step().unwrap() > 10);
    }
}

#[test]
fn read_only_run_is_evaluated() {
    let shell = Shell::new();
    shell.run_ok(&format!("{SHORT_FIT} --run_dir r --trainer.trace_hooks true"));
    let chmod = |mode| Command::new("chmod").args(["-R", mode]).arg(shell.path("r")).status();
    chmod("a-w").unwrap();
    let mut command = shell.command("test --run_dir r --json");
    if fs::metadata(shell.path("r")).unwrap().uid() == 0 {
        // Root ignores file modes unless it drops this capability.
        command = wrap_command(&["setpriv", "--bounding-set=-dac_override"], &command);
    }
    let output = command.output().unwrap();
    chmod("u+w").unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains("read-only"), "{stderr}");
    let metrics: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(metrics, shell.run_json("test --run_dir r"));
}

#[test]
fn home_is_expanded_and_urls_and_variables_are_rejected() {
    let shell = Shell::new();
    let run_with_home = |line: &str, flag: &str| {
        let output =
            shell.command(line).arg(flag).env("HOME", shell.path("home")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    run_with_home(SHORT_FIT, "--trainer.default_root_dir=~/logs");
    run_with_home("predict --run_dir home/logs/version_0", "--output=~/out.csv");
    run_with_home("report --output home/page.html", "~/logs");
    assert!(shell.path("home/out.csv").exists());
    for (flags, cause) in [
        ("--trainer.default_root_dir file:./logs", "URL"),
        ("--trainer.default_root_dir logs/${oc.env:USER}", "variable"),
        ("--run_dir s3://bucket/run", "URL"),
        ("--run_dir $SCRATCH/run", "variable"),
        ("--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.dirpath gs://bucket", "URL"),
    ] {
        shell.assert_fails(&format!("{SHORT_FIT} {flags}"), 2, &[cause]);
    }
    assert_eq!(shell.path("").read_dir().unwrap().count(), 1);
}

#[test]
fn token_is_sent_only_to_server_named_by_user() {
    let (shell, listener) = (Shell::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let _ = sender.send(lines.take_while(|line| !line.is_empty()).collect::<String>());
            let _ =
                write!(stream, "HTTP/1.1 401 X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        }
    });
    let sends_token = |line: &str, tracking_uri: &str| {
        let mut command = shell.command(line);
        command.env("MLFLOW_TRACKING_TOKEN", "t0ken").env("MLFLOW_TRACKING_URI", tracking_uri);
        assert!(command.env_remove("MLFLOW_TRACKING_PASSWORD").output().unwrap().status.success());
        let requests: Vec<String> = requests.try_iter().collect();
        assert!(!requests.is_empty(), "{line}");
        requests.iter().any(|request| request.contains("Bearer t0ken"))
    };
    let uri_flag = format!("--trainer.logger.tracking_uri {url}");
    let fit = format!("{SHORT_FIT} --run_dir r --trainer.logger MLFlowLogger {uri_flag}");
    assert!(sends_token(&fit, ""));
    assert!(!sends_token("test --run_dir r", ""));
    assert!(!sends_token("fit --run_dir r --trainer.max_steps 3", &format!("{url}/other")));
    assert!(sends_token("test --run_dir r", &format!("{url}/")));
    assert!(sends_token(&format!("test --run_dir r {uri_flag}"), ""));
}

#[test]
fn errors_do_not_repeat_url_passwords() {
    let shell = Shell::new();
    for flags in ["--trainer.logger ", "--run_dir ", "--trainer.max_epochs ", "uri="] {
        let line = format!("fit {flags}http://ada:open/sesame@127.0.0.1:1");
        shell.assert_fails(&line, 2, &["ada:***@127.0.0.1"]);
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Notifier {
    api_key: String,
    database: String,
}

#[fulmen::hooks]
impl Callback for Notifier {
    fn on_fit_start(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        assert_eq!([&self.api_key, &self.database], ["sesame", "db://ada:sesame@127.0.0.1"]);
        Ok(())
    }
}

#[test]
fn credentials_in_options_are_not_stored() {
    let shell = Shell::new();
    let fit = |flags: &str| {
        let line = format!(
            "{SHORT_FIT} --trainer.on_signal=leave --run_dir={} {flags}",
            shell.path("r").display()
        );
        fulmen_zoo::cli().callback::<Notifier>().run_with(line.split_whitespace())
    };
    let credentials = "--trainer.callbacks.api_key=sesame \
                       --trainer.callbacks.database=db://ada:sesame@127.0.0.1";
    fit(&format!("--trainer.callbacks+=Notifier {credentials}")).unwrap();
    let error = fit("--trainer.max_steps=3").unwrap_err().to_string();
    assert!(error.contains("--trainer.callbacks.0.init_args.api_key"), "{error}");
    fit(&format!("--trainer.max_steps=3 {credentials}")).unwrap();
    let grep = Command::new("grep").args(["-rl", "sesame"]).arg(shell.path("r")).output().unwrap();
    assert_eq!((grep.status.code(), String::from_utf8_lossy(&grep.stdout)), (Some(1), "".into()));
}

#[derive(Module)]
struct Regressor {
    projection: nn::Linear,
}

#[fulmen::hooks]
impl Task for Regressor {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.projection.forward(x).square().mean(Kind::Float).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 0.1).into())
    }
}

#[test]
fn checkpoint_from_program_without_cli_is_exported() {
    let (shell, mut task) = (Shell::new(), Regressor { projection: nn::Linear::new(2, 3) });
    let dataset = TensorDataset::new(Tensor::ones([4, 2], (Kind::Float, Device::Cpu))).unwrap();
    let trainer =
        Trainer::new().run_dir(shell.path("r")).max_epochs(1).accelerator(fulmen::Accelerator::Cpu);
    trainer.enable_progress_bar(false).fit(&mut task, DataLoader::new(dataset, 2)).unwrap();
    for source in ["--run_dir r", "--ckpt_path r/checkpoints/last.safetensors"] {
        shell.run_ok(&format!("export {source} --output out.safetensors"));
        assert_eq!(weights::read(&shell.path("out.safetensors")).unwrap(), task.weights());
    }
}
