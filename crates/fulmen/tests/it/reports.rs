//! TensorBoard's events and the HTML report.

use crate::support::*;
use fulmen::callbacks::LambdaCallback;
use fulmen::prelude::*;
use fulmen::reports::render;
use prost::Message;
use std::fmt::Write;
use std::fs;
use std::path::Path;

const MARKUP: &str = "<script>alert(1)</script>";

#[derive(Message)]
struct Event {
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, tag = "2")]
    scalar: f32,
}

/// The steps and scalars under a tag, in the order in which TensorBoard reads them.
fn read_scalar_events(directory: &Path, tag: &str) -> Vec<(i64, f32)> {
    let mut paths: Vec<_> =
        directory.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.to_string_lossy().contains("tfevents"));
    paths.sort();
    let bytes = paths.iter().flat_map(|path| fs::read(path).unwrap()).collect::<Vec<_>>();
    let (mut rest, mut scalars) = (&bytes[..], Vec::new());
    while let Some((length, _)) = rest.split_first_chunk() {
        let end = 12 + u64::from_le_bytes(*length) as usize;
        let Event { step, summary } = Event::decode(&rest[12..end]).unwrap();
        let values = summary.into_iter().flat_map(|summary| summary.values);
        scalars.extend(values.filter(|value| value.tag == tag).map(|value| (step, value.scalar)));
        rest = &rest[end + 4..];
    }
    scalars
}

fn create_artifact_callback() -> LambdaCallback {
    LambdaCallback::new().on_train_epoch_end(|_, cx| {
        cx.log(MARKUP, 1);
        cx.log_text(&format!("text {MARKUP}"), MARKUP)?;
        cx.log_table("table", &[MARKUP], vec![vec![MARKUP.to_owned()]])?;
        cx.log_image("image", &Tensor::rand([4, 4], (Kind::Float, Device::Cpu)))?;
        cx.log_histogram("histogram", &Tensor::rand([40], (Kind::Float, Device::Cpu)))
    })
}

#[test]
fn resume_with_truncated_event_file_logs_each_step_once() {
    let directory = create_temp_dir();
    let data = || create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0]);
    let trainer = || create_saving_trainer(&directory).save_every(Span::Steps(2));
    assert_fails(
        trainer().callback(CrashAfter(4)).fit(&mut Toy::new(), data()),
        &["injected crash"],
    );
    assert_eq!(read_scalar_events(directory.path(), "x").len(), 3);
    let first = directory.path().join("events.out.tfevents.000000.fulmen");
    let bytes = fs::read(&first).unwrap();
    fs::write(&first, [&bytes[..], &bytes[..9]].concat()).unwrap();

    let mut task = Toy::new();
    trainer().fit(&mut task, data()).unwrap();
    trainer().test(&mut task, create_scalar_loader(&[1.0])).unwrap();
    assert_eq!(
        read_scalar_events(directory.path(), "x"),
        [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0), (5, 5.0)]
    );
    assert_eq!(
        read_scalar_events(&directory.path().join("tensorboard-test"), "test_w"),
        [(0, -15.0)]
    );
}

#[test]
fn restarted_run_hides_previous_events() {
    let directory = create_temp_dir();
    for value in [1.0, 2.0] {
        create_saving_trainer(&directory)
            .enable_checkpointing(false)
            .fit(&mut Toy::new(), create_scalar_loader(&[value]))
            .unwrap();
    }
    assert_eq!(read_scalar_events(directory.path(), "x"), [(1, 2.0)]);
}

#[test]
fn all_event_types_resume_bit_exactly() {
    let fit = |trainer| {
        apply_test_defaults(trainer)
            .max_epochs(2)
            .callback(create_artifact_callback())
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 2]))
    };
    assert!(fulmen::testing::check_resume(fit).unwrap().safe_points > 4);
}

#[test]
fn report_shows_best_checkpoint_and_artifacts_and_escapes_html() {
    let directory = create_temp_dir();
    let run = directory.path().join("<b>run");
    let best = ModelCheckpoint::new().monitor("score", Mode::Max);
    let mut trainer = create_saving_trainer(&run)
        .max_epochs(3)
        .callback(create_score_callback(&[0.25, 0.875, 0.5]))
        .callback(best)
        .callback(create_artifact_callback());
    trainer
        .fit(&mut Toy::new(), (create_scalar_loader(&[1.0; 2]), create_scalar_loader(&[1.0])))
        .unwrap();
    let page = fs::read_to_string(run.join("report.html")).unwrap();
    for expected in [
        "checkpoints/best.safetensors, from step 4",
        "<td>score</td><td>0.875</td><td>0.5</td><td>0.25</td><td>0.875</td>",
        "data:image/png;base64,iVBOR",
        "<pre>&lt;script&gt;alert(1)&lt;/script&gt;</pre>",
        "<td>&lt;script&gt;",
        "<h1>&lt;b&gt;run</h1>",
    ] {
        assert!(page.contains(expected), "the report lacks {expected}");
    }
    let other = directory.path().join("other");
    create_saving_trainer(&other).fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
    let comparison = render(&[&run, &other]).unwrap();
    assert!(comparison.contains("other</span>") && comparison.contains("<td>0.875</td>"));
    assert!(
        [page, comparison].iter().all(|page| !page.contains("<script") && !page.contains("<b>"))
    );
}

#[test]
fn report_downsamples_long_run_and_keeps_outlier() {
    let (directory, mut rows) = (create_temp_dir(), "epoch,step,loss,flat,huge\n".to_owned());
    for step in 0..200_000 {
        let loss = if step == 123_457 { 77.0 } else { 1.0 / f64::from(step) };
        writeln!(
            rows,
            "0,{step},{loss:?},0.0,{}",
            ["1.7e308", "-1.7e308", "NaN"][step as usize % 3]
        )
        .unwrap();
    }
    fs::write(directory.path().join("metrics.csv"), rows + "0,2000").unwrap();
    let page = render(&[&directory]).unwrap();
    assert!(page.len() < 80_000, "{} bytes", page.len());
    assert!(
        page.contains("<td>77</td>")
            && page.contains("1 not finite")
            && page.contains("<dd>199999</dd>")
    );
    assert!(!page.contains("NaN,") && !page.contains(",NaN"));
    assert_fails(render(&[directory.path().join("typo")]), &["typo is not a run directory"]);
}
