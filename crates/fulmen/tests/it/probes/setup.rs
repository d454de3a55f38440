//! Module selection, configuration, attachment and removal of probes.

use super::{
    Minimize, configure_probes, make_diagonal_linear, make_loaders, make_recording_probe,
    make_row_loader,
};
use crate::support::*;
use fulmen::Hook;
use fulmen::prelude::*;
use fulmen::probes::{Limit, Probe, Selector};

/// The paths on which a probe fires in one batch.
fn list_selected_paths(selector: Selector, limit: Limit) -> String {
    let event_log = EventLog::default();
    create_bare_trainer()
        .probe(make_recording_probe(&event_log).select(selector).limit(limit))
        .fit(&mut Net::new(), make_loaders(1))
        .unwrap();
    event_log.take().join(",").replace(" fit 0.0", "")
}

#[test]
fn modules_are_selected_by_type_tag_or_path_and_limited_in_declaration_order() {
    let select_linear = || Selector::type_name("Linear");
    assert_eq!(list_selected_paths(select_linear(), Limit::All), "body.0,head");
    assert_eq!(list_selected_paths(select_linear(), Limit::First), "body.0");
    assert_eq!(list_selected_paths(select_linear(), Limit::Last), "head");
    assert_eq!(list_selected_paths(Selector::tag("norm"), Limit::All), "body.1");
    assert_eq!(list_selected_paths(Selector::path("*"), Limit::All), "body,head");
    assert_eq!(list_selected_paths(Selector::path("body.*"), Limit::Last), "body.2");
    assert_eq!(list_selected_paths(Selector::path("**.[02]"), Limit::All), "body.0,body.2");
    assert_eq!(list_selected_paths(Selector::All, Limit::All), "body.0,body.1,body.2,body,head,");
}

#[test]
fn config_resolves_registered_function_and_overrides_its_defaults() -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Args {
        greeting: String,
    }
    let event_log = EventLog::default();
    let (plain_notes, greeting_notes) = (event_log.clone(), event_log.clone());
    let trainer = create_bare_trainer()
        .probe_function("plain", move |()| {
            Ok(make_recording_probe(&plain_notes).limit(Limit::Last).period(2))
        })
        .probe_function("greet", move |Args { greeting }| {
            let event_log = greeting_notes.clone();
            Ok(Probe::from_fn("greet", move |firing, _| {
                event_log.add(format!("{greeting} {}", firing.name()))
            }))
        });
    let yaml = "
        - {function: plain, type: Linear}
        - function: greet
          args: {greeting: hello}
          name: late
          tag: dropout
          triggers: on_train_batch_end
          stage: validate";
    configure_probes(trainer, yaml)?.fit(&mut Net::new(), make_loaders(2))?;
    assert_eq!(event_log.take(), ["head fit 0.0", "hello late/validate/body.2"]);
    Ok(())
}

#[test]
fn each_trainer_call_attaches_and_reports_probe_once() -> Result<()> {
    let event_log = EventLog::default();
    let probe_notes = event_log.clone();
    let probe = Probe::with_state("count", 0, move |count, _, _| {
        *count += 1;
        probe_notes.add(count)
    });
    let probe = probe
        .select(Selector::path("head"))
        .triggers([Hook::OnTrainStart, Hook::OnValidationStart]);
    let mut trainer = configure_probes(
        create_bare_trainer().probe(probe),
        "[{function: stats, tag: linear, period: 5}]",
    )?;
    let mut net = Net::new();
    let reports = [
        trainer.fit(&mut net, make_loaders(2))?,
        trainer.validate(&mut net, make_loaders(2).1)?,
        trainer.fit(&mut net, make_loaders(2))?,
    ];
    assert_eq!(event_log.take(), ["1", "2", "3", "1", "2"]);
    for report in &reports {
        assert_eq!(
            count_notices(report, "The probe `count` observes the forward pass of `head`"),
            1
        );
        assert_eq!(
            count_notices(
                report,
                "`body.0`, `head`; it is armed by on_train_epoch_start, once every 5"
            ),
            1
        );
    }

    assert_fails(trainer.remove_probe("stat"), &["no probe `stat`", "count, stats"]);
    trainer.remove_probe("count")?;
    trainer.remove_probe("stats")?;
    assert_eq!(count_notices(&trainer.fit(&mut net, make_loaders(2))?, "probe"), 0);
    assert!(event_log.take().is_empty());
    Ok(())
}

#[test]
fn invalid_probe_config_is_rejected_with_valid_values_before_first_step() {
    let cases: [(&str, &[&str]); 14] = [
        ("function: stat", &["did you mean `stats`", "dead_units, first_non_finite, heat_map"]),
        ("function: stats, triggers: on_train_strat", &["`on_train_start`?", "on_fit_start, "]),
        ("function: stats, triggers: [on_epoch_end]", &["use `on_train_epoch_end`"]),
        ("function: stats, triggers: []", &["`triggers` is empty"]),
        ("function: stats, triggers: state_dict", &["on_save_checkpoint"]),
        ("function: stats, period: 0", &["`period` must be at least 1"]),
        ("function: stats, stage: training", &["train, validate, test, predict"]),
        (
            "function: stats, stage: test, direction: gradient",
            &["`direction: gradient` requires the training stage"],
        ),
        ("function: stats, args: {of: weights}", &["`stats`", "`outputs`, `inputs`, `parameters`"]),
        ("function: stats, type: Linear, tag: norm", &["only one of"]),
        ("function: dead_units", &["the type `ReLU`", "BatchNorm1d, Dropout, Linear, Net"]),
        ("function: heat_map", &["the tag `conv`", "batch_norm, dropout, linear, norm"]),
        ("function: stats, path: 'body.9'", &["body, body.0, body.1, body.2, head"]),
        ("function: heat_map, path: head, args: {tensor: w}", &["no tensor `w`", "bias, weight"]),
    ];
    for (entry, fragments) in cases {
        let mut trainer = configure_probes(
            create_bare_trainer().callback(CrashAfter(1)),
            &format!("[{{{entry}}}]"),
        )
        .unwrap();
        let result = trainer.fit(&mut Net::new(), make_loaders(1));
        assert_eq!(result.as_ref().err().map(fulmen::exit_status), Some(2), "{entry}");
        assert_fails(result, fragments);
    }
    assert_fails(
        configure_probes(create_bare_trainer(), "[{function: stats, limit: second}]"),
        &["first", "last", "all"],
    );
    let mut duplicate_names =
        configure_probes(create_bare_trainer(), "[{function: stats}, {function: stats}]").unwrap();
    assert_fails(
        duplicate_names.fit(&mut Net::new(), make_loaders(1)),
        &["two probes are named `stats`"],
    );
}

#[derive(Module)]
struct Untapped(nn::Linear);

#[derive(Module)]
struct ZeroSized;

#[fulmen::forward]
impl ZeroSized {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.neg()
    }
}

#[derive(Module)]
struct Unobservable {
    wrapped: Untapped,
    zero_sized: Vec<ZeroSized>,
}

#[fulmen::forward]
impl Unobservable {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.wrapped.0.forward(x)
    }
}

#[test]
fn module_without_observable_forward_is_rejected() -> Result<()> {
    let event_log = EventLog::default();
    let fit = |selector| {
        let mut task = Minimize(Unobservable {
            wrapped: Untapped(make_diagonal_linear(&[1.0])),
            zero_sized: vec![ZeroSized, ZeroSized],
        });
        create_bare_trainer()
            .probe(make_recording_probe(&event_log).select(selector))
            .fit(&mut task, make_row_loader(&[[1.0]]))
    };
    assert_fails(fit(Selector::type_name("Untapped")), &["`wrapped`", "add `#[fulmen::forward]`"]);
    assert_fails(fit(Selector::path("zero_sized.0")), &["zero-sized"]);
    fit(Selector::path("wrapped"))?;
    assert_eq!(event_log.take(), ["wrapped fit 0.0"]);
    Ok(())
}
