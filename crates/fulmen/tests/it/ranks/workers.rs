//! Ranks that fulmen spawns, and ranks that a launcher starts.

use super::{
    find_free_port, get_scenario, get_shared_directory, make_torchrun_variables, run_scenario,
    spawn_subprocess, wait_for_output,
};
use crate::support::*;
use fulmen::distributed::StrategyName;
use fulmen::prelude::*;
use std::collections::BTreeSet;

#[test]
fn parent_gets_the_results_and_workers_skip_code_after_the_last_call() {
    let directory = get_shared_directory();
    if get_scenario().is_none() {
        let output = run_scenario("program");
        assert_eq!(output.matches("after the last call").count(), 1, "{output}");
        return;
    }
    let (mut task, mut trainer) = (Toy::new(), create_saving_trainer(&directory).devices(2));
    let report = trainer
        .fit(
            &mut task,
            (create_scalar_loader(&[1.0, 3.0, 5.0]), create_scalar_loader(&[4.0, 6.0, 8.0])),
        )
        .unwrap();
    assert_eq!((task.weight(), report.metrics["val_loss"]), (-7.0, 6.0));
    let mut best = Toy::new();
    let report = trainer
        .ckpt_path(report.best_checkpoint.unwrap())
        .test(&mut best, create_scalar_loader(&[1.0, 2.0, 3.0]));
    assert_eq!(report.unwrap().metrics["test_w"], -14.0);
    eprintln!("after the last call");
}

#[test]
fn explicit_strategy_on_one_rank_matches_a_plain_run() {
    let fit = |strategy| {
        let (mut task, mut trainer) = (Toy::new(), create_bare_trainer());
        trainer.options_mut().strategy = strategy;
        trainer.fit(&mut task, create_batched_loader(&[1.0, 2.0, 4.0], 2)).unwrap();
        task.weight()
    };
    assert_eq!([StrategyName::Auto, StrategyName::Ddp, StrategyName::Zero2].map(fit), [-5.5; 3]);
}

/// The addresses that this process listens on, in the hex format of `/proc/net/tcp`.
fn list_listen_addresses() -> BTreeSet<String> {
    let links = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .flat_map(|entry| std::fs::read_link(entry?.path()));
    let sockets: Vec<_> = links.map(|link| link.display().to_string()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| Vec::from_iter(row.split_whitespace()));
    let listening =
        rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])));
    listening.map(|row| row[1].split(':').next().unwrap().to_owned()).collect()
}

#[test]
fn single_node_ranks_listen_on_loopback_only_and_split_the_cores() {
    define_toy_task!(ListsSockets and {
        fn on_train_end(&mut self, cx: &mut Context) -> Result<()> {
            let all = cx.group().gather(&(list_listen_addresses(), fulmen::tch::get_num_threads()))?;
            all.iter().try_for_each(|entry| self.event_log.add(format!("{entry:?}")))
        }
    });
    if get_scenario().is_none() {
        run_scenario("isolated process");
        return;
    }
    create_bare_trainer().fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
    let (mut task, threads) = (ListsSockets::new(), fulmen::tch::get_num_threads());
    create_bare_trainer().devices(2).fit(&mut task, create_scalar_loader(&[1.0])).unwrap();
    let expected_threads =
        if std::env::var_os("OMP_NUM_THREADS").is_some() { threads } else { (threads / 2).max(1) };
    assert_eq!(task.event_log.take(), vec![format!("({{\"0100007F\"}}, {expected_threads})"); 2]);
    assert_eq!(fulmen::tch::get_num_threads(), threads);
}

struct Download {
    per_node: bool,
    fails: bool,
    ran: bool,
}

#[fulmen::hooks]
impl DataModule for Download {
    fn prepare_data_per_node(&self) -> bool {
        self.per_node
    }

    fn prepare_data(&mut self, _: &mut Context) -> Result<()> {
        self.ran = true;
        fulmen::ensure!(!self.fails, "the server is down");
        Ok(())
    }

    fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(create_scalar_loader(&[1.0; 4]).into())
    }
}

#[test]
fn prepare_data_runs_once_per_node_or_job_and_its_error_propagates() {
    let Some(rank) = get_scenario() else {
        let port = find_free_port();
        let ranks = [0, 1, 2, 3]
            .map(|rank| spawn_subprocess(&rank.to_string(), &make_torchrun_variables(rank, port)));
        ranks
            .map(wait_for_output)
            .iter()
            .for_each(|(status, output)| assert_eq!(*status, Some(0), "{output}"));
        return;
    };
    for (per_node, expected_ranks) in [(true, "02"), (false, "0")] {
        let mut data = Download { per_node, fails: false, ran: false };
        create_bare_trainer().validate(&mut Toy::new(), &mut data).unwrap();
        assert_eq!(data.ran, expected_ranks.contains(&rank));
    }
    let mut data = Download { per_node: false, fails: true, ran: false };
    assert_fails(
        create_bare_trainer().validate(&mut Toy::new(), &mut data),
        &["rank 0 failed", "the server is down"],
    );
}

#[test]
fn all_launched_ranks_report_the_killed_rank() {
    define_toy_task!(KillsRankTwo and {
        fn on_train_epoch_end(&mut self, cx: &mut Context) -> Result<()> {
            if cx.rank() == 2 {
                signal_hook::low_level::raise(signal_hook::consts::SIGKILL)?;
            }
            Ok(())
        }
    });
    if get_scenario().is_some() {
        return assert_fails(
            create_bare_trainer().fit(&mut KillsRankTwo::new(), create_scalar_loader(&[1.0; 4])),
            &["rank 2 failed"],
        );
    }
    let port = find_free_port();
    let results = [0, 1, 2, 3]
        .map(|rank| spawn_subprocess("rank", &make_torchrun_variables(rank, port)))
        .map(wait_for_output);
    assert_eq!(
        results.each_ref().map(|(status, _)| *status),
        [Some(0), Some(0), None, Some(0)],
        "{results:?}"
    );
}

#[test]
fn each_node_spawns_its_workers_without_a_launcher() {
    if get_scenario().is_some() {
        let mut task = Toy::new();
        create_bare_trainer()
            .devices(2)
            .num_nodes(2)
            .fit(&mut task, create_scalar_loader(&[1.0, 2.0, 3.0, 6.0, 5.0]))
            .unwrap();
        assert_eq!(fulmen::distributed::is_main_process(), get_scenario().unwrap() == "0");
        return assert_eq!(task.weight(), -8.0);
    }
    let port = find_free_port().to_string();
    let variables = |node: &str| {
        [
            ("NODE_RANK", node.to_owned()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", port.clone()),
        ]
    };
    for (status, output) in
        ["1", "0"].map(|node| spawn_subprocess(node, &variables(node))).map(wait_for_output)
    {
        assert_eq!(status, Some(0), "{output}");
    }
}
