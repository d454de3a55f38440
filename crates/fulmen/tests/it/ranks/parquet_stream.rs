//! Streaming of Parquet files, on one rank and on several.

use super::{get_scenario, get_shared_directory, run_scenario};
use crate::support::*;
use fulmen::data::table::{Format, Frame};
use fulmen::data::{ParquetFiles, ParquetLoader};
use fulmen::distributed::is_main_process;
use fulmen::prelude::*;
use parquet::data_type::{FloatType, Int64Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use proptest::prelude::{ProptestConfig, proptest};
use std::ops::Range;
use std::path::Path;

const PYARROW_FIXTURE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/columns.parquet");

/// Each row has its index as `id`, and `width` copies of that as `x`.
fn write_file(path: &Path, ids: Range<i64>, group_rows: usize, width: usize) {
    let schema =
        parse_message_type("message rows { required int64 id; repeated float x; }").unwrap();
    let file = std::fs::File::create(path).unwrap();
    let mut writer = SerializedFileWriter::new(file, schema.into(), Default::default()).unwrap();
    for ids in Vec::from_iter(ids).chunks(group_rows) {
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int64Type>().write_batch(ids, None, None).unwrap();
        column.close().unwrap();
        let x: Vec<f32> = ids.iter().flat_map(|id| vec![*id as f32; width]).collect();
        let repetition_levels: Vec<i16> =
            (0..x.len()).map(|index| (index % width > 0).into()).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column
            .typed::<FloatType>()
            .write_batch(&x, Some(&vec![1; x.len()]), Some(&repetition_levels))
            .unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    writer.close().unwrap();
}

/// Three files, one of them empty.
fn write_files(directory: &Path, rows: i64, group_rows: usize) {
    for (index, ids) in [0..rows / 3, 0..0, rows / 3..rows].into_iter().enumerate() {
        write_file(&directory.join(format!("part-{index}.parquet")), ids, group_rows, 2);
    }
}

fn create_id_loader(directory: &Path, batch_size: usize) -> ParquetLoader {
    ParquetLoader::new(ParquetFiles::open(directory, &["x", "id"]).unwrap(), batch_size, |rows| {
        let x = rows.tensor("x")?.select(1, 1);
        fulmen::ensure!(
            x.to_kind(Kind::Int64).equal(&rows.tensor("id")?),
            "columns `x` and `id` are misaligned"
        );
        Ok(x)
    })
}

define_toy_task!(IdRecorder and {
    fn on_train_batch_end(&mut self, _: &Outcome, x: &Tensor, cx: &mut Context) -> Result<()> {
        let all = Tensor::cat(&cx.group().gather_tensors(x)?, 0);
        Vec::<i64>::try_from(all)?.iter().try_for_each(|id| self.event_log.add(id))
    }
});

fn collect_trained_ids(mut trainer: Trainer, loader: ParquetLoader) -> Vec<i64> {
    let mut task = IdRecorder::new();
    trainer.fit(&mut task, loader).unwrap();
    task.event_log.take().iter().map(|id| id.parse().unwrap()).collect()
}

fn to_sorted(ids: &[i64]) -> Vec<i64> {
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_row_occurs_once_per_epoch_for_any_worker_count_and_resume_step(
        rows in 30..200i64, group_rows in 1..50usize, batch_size in 1..12usize, buffer in 0..70usize, stop_step in 1..3i64,
    ) {
        let (directory, run) = (create_temp_dir(), create_temp_dir());
        write_files(directory.path(), rows, group_rows);
        let loader = |workers| create_id_loader(directory.path(), batch_size).shuffle_buffer(buffer).num_workers(workers);
        let uninterrupted = collect_trained_ids(create_bare_trainer().max_epochs(2), loader(0));
        let (first, second) = uninterrupted.split_at(rows as usize);
        assert!(to_sorted(first) == Vec::from_iter(0..rows) && to_sorted(second) == to_sorted(first));
        assert_eq!((first.is_sorted(), first == second), (buffer == 0, buffer == 0));
        let mut resumed = collect_trained_ids(create_saving_trainer(&run).max_epochs(2).max_steps(stop_step), loader(1));
        resumed.extend(collect_trained_ids(create_saving_trainer(&run).max_epochs(2), loader(3)));
        assert_eq!(resumed, uninterrupted);
    }
}

#[test]
fn drop_last_drops_different_rows_in_each_epoch() {
    let directory = create_temp_dir();
    write_files(directory.path(), 43, 10);
    let loader = create_id_loader(directory.path(), 10).shuffle_buffer(160).drop_last(true);
    let mut all = to_sorted(&collect_trained_ids(create_bare_trainer().max_epochs(4), loader));
    all.dedup();
    assert_eq!(all.len(), 43);
}

#[test]
fn ranks_shard_rows_and_resume_in_order_at_any_world_size() {
    let root = get_shared_directory();
    let data = root.join("data");
    let Some(part) = get_scenario() else {
        std::fs::create_dir(&data).unwrap();
        write_files(&data, 101, 7);
        let outputs =
            ["2 uninterrupted -1", "2 resumed 4", "3 resumed 9", "1 resumed -1"].map(run_scenario);
        let parse_ids = |output: &String| {
            let words = output.lines().filter_map(|line| line.strip_prefix("id "));
            words.map(|id| id.parse().unwrap()).collect::<Vec<i64>>()
        };
        assert_eq!(to_sorted(&parse_ids(&outputs[0])), Vec::from_iter(0..101));
        return assert_eq!(
            Vec::from_iter(outputs[1..].iter().flat_map(parse_ids)),
            parse_ids(&outputs[0])
        );
    };
    let [ranks, name, steps] = part.split(' ').collect::<Vec<_>>()[..] else { panic!("{part}") };
    let (ranks, loader) = (ranks.parse::<usize>().unwrap(), || {
        create_id_loader(&data, 4).shuffle_buffer(20).num_workers(2)
    });
    let ids = collect_trained_ids(
        create_saving_trainer(root.join(name)).devices(ranks).max_steps(steps.parse().unwrap()),
        loader(),
    );
    ids.iter().filter(|_| is_main_process()).for_each(|id| eprintln!("id {id}"));
    let doubled = create_bare_trainer()
        .devices(ranks)
        .predict(&mut Toy::new(), loader())
        .unwrap()
        .concat()
        .unwrap();
    assert_eq!(Vec::<i64>::try_from(doubled / 2).unwrap(), Vec::from_iter(0..101));
}

#[test]
fn peak_memory_is_independent_of_dataset_size() {
    let root = get_shared_directory();
    if let Some(part) = get_scenario() {
        let loader =
            ParquetLoader::new(ParquetFiles::open(root.join(part), &["x"]).unwrap(), 512, |rows| {
                rows.tensor("x")
            });
        create_bare_trainer()
            .fit(&mut Toy::new(), loader.shuffle_buffer(2048).num_workers(1))
            .unwrap();
        return eprintln!("{}", std::fs::read_to_string("/proc/self/status").unwrap());
    }
    // 2 MB of values in each file, and 40 MB in all.
    write_file(&root.join("rows"), 0..8192, 128, 64);
    (0..20).for_each(|copy| {
        std::fs::hard_link(root.join("rows"), root.join(format!("{copy:02}.parquet"))).unwrap()
    });
    let [small, large] = ["0[01].parquet", "*.parquet"].map(|pattern| {
        let status = run_scenario(pattern);
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    });
    println!("peak kB: {small} and {large}");
    assert!(large < small + 8000, "{small} kB became {large} kB");
}

#[test]
fn pyarrow_column_types_are_read() {
    let columns = ["small", "unsigned", "flag", "double", "text", "fixed", "ragged"];
    let loader =
        ParquetLoader::new(ParquetFiles::open(PYARROW_FIXTURE, &columns).unwrap(), 3, |rows| {
            let read_numbers = |name| {
                Ok::<_, fulmen::Error>(Vec::<f64>::try_from(rows.tensor(name)?.flatten(0, -1))?)
            };
            assert_eq!(read_numbers("small")?, [-1.0, 2.0, 3.0]);
            assert_eq!(read_numbers("unsigned")?, [4e9, 0.0, 1.0]);
            assert_eq!(read_numbers("flag")?, [1.0, 0.0, 1.0]);
            assert_eq!(read_numbers("double")?, [0.1, 0.2, 0.3]);
            assert_eq!(
                (read_numbers("fixed")?, rows.tensor("fixed")?.size()),
                (vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], vec![3, 2])
            );
            assert_eq!(rows.texts("text")?, ["a", "", "größer"]);
            let ragged = rows.lists("ragged")?.into_iter().map(Vec::<i64>::try_from);
            assert_eq!(ragged.collect::<Result<Vec<_>, _>>()?, [vec![7], vec![], vec![8, 9]]);
            assert_fails(rows.tensor("ragged"), &["differ in length", "`lists`"]);
            rows.tensor("double")
        });
    assert_eq!(
        create_bare_trainer().validate(&mut Toy::new(), loader).unwrap().metrics["val_loss"] as f32,
        0.2
    );
}

#[test]
fn errors_name_the_file_and_the_cause() {
    let read = |path: &Path, column: &'static str| {
        let loader = ParquetLoader::new(ParquetFiles::open(path, &[column])?, 2, move |rows| {
            rows.tensor(column)
        });
        create_bare_trainer().validate(&mut Toy::new(), loader)
    };
    for (column, cause) in [
        ("holes", "missing values"),
        ("list_holes", "missing values"),
        ("money", "decimals"),
        ("nested", "nested deeper"),
        ("smal", "no column `smal`; the columns are small, "),
    ] {
        assert_fails(read(PYARROW_FIXTURE.as_ref(), column), &["columns.parquet", cause]);
    }
    let directory = create_temp_dir();
    assert_fails(read(directory.path(), "x"), &["there is no Parquet file"]);
    std::fs::write(
        directory.path().join("truncated.parquet"),
        &std::fs::read(PYARROW_FIXTURE).unwrap()[..500],
    )
    .unwrap();
    assert_fails(read(directory.path(), "x"), &["in the Parquet file", "truncated.parquet"]);
}

fn write_schema_only(path: &Path, fields: &str) {
    let schema = parse_message_type(&format!("message rows {{ {fields} }}")).unwrap();
    let file = std::fs::File::create(path).unwrap();
    SerializedFileWriter::new(file, schema.into(), Default::default()).unwrap().close().unwrap();
}

#[test]
fn files_with_different_time_units_are_rejected() {
    let directory = create_temp_dir();
    for unit in ["MICROS", "NANOS"] {
        let fields = format!("required int64 created (TIMESTAMP({unit},true));");
        write_schema_only(&directory.path().join(format!("{unit}.parquet")), &fields);
    }
    assert_fails(ParquetFiles::open(directory.path(), &["created"]), &["NANOS", "time unit"]);
}

#[test]
fn table_column_limit_applies_to_parquet() {
    let directory = create_temp_dir();
    let path = directory.path().join("wide.parquet");
    let fields = (0..20_001).map(|index| format!("required float c{index};\n"));
    write_schema_only(&path, &fields.collect::<String>());
    let frame = Frame::read(&path, &Format::default(), &["c0"]);
    assert_fails(frame.map(drop), &["20001 columns, and the limit is 20000"]);
}
