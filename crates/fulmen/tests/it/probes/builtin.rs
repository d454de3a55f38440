//! The built-in probes.

use super::{Minimize, configure_probes, make_diagonal_linear, make_row_loader};
use crate::support::*;
use fulmen::loggers::Image;
use fulmen::prelude::*;
use fulmen::probes::{Direction, Probe, heat_map};
use std::fs;
use std::path::Path;

fn read_artifact(directory: impl AsRef<Path>, path: &str) -> String {
    fs::read_to_string(directory.as_ref().join("artifacts").join(path)).unwrap()
}

#[test]
fn statistics_and_histograms_cover_outputs_gradients_and_parameters() -> Result<()> {
    let directory = create_temp_dir();
    let yaml = "
        - {function: stats, path: '0'}
        - {function: stats, path: '0', name: gradients, direction: gradient}
        - {function: stats, path: '0', name: weights, args: {of: parameters}}
        - {function: stats, path: '0', name: weight_gradients, args: {of: parameters}, direction: gradient}
        - {function: histogram, path: '0'}";
    let mut task = Minimize(nn::Sequential::new().then(make_diagonal_linear(&[3.0, -2.0])));
    configure_probes(create_saving_trainer(&directory), yaml)?
        .fit(&mut task, make_row_loader(&[[1.0, 2.0], [9.0, 9.0]]))?;
    for (name, expected) in [
        ("stats/0/output/mean", -0.5),
        ("stats/0/output/std", 3.5),
        ("stats/0/output/min", -4.0),
        ("stats/0/output/max", 3.0),
        ("stats/0/output/norm", 5.0),
        ("gradients/0/output_grad/mean", 0.5),
        ("weights/0/weight/mean", 0.25),
        ("weight_gradients/0/weight_grad/mean", 0.75),
    ] {
        assert_eq!(read_logged_metric(&directory, name), [(1, expected)], "{name}");
    }
    let histogram = read_artifact(&directory, "histogram/0/output/step-000000-batch-0.csv");
    let nonempty_bins: Vec<_> = histogram.lines().filter(|bin| bin.ends_with(",1")).collect();
    assert!(
        nonempty_bins.len() == 2
            && nonempty_bins[0].starts_with("-4.0,")
            && nonempty_bins[1].ends_with(",3.0,1")
    );
    Ok(())
}

#[derive(Module)]
struct LinearRelu {
    layer: nn::Linear,
    relu: nn::ReLU,
}

#[fulmen::hooks]
impl Task for LinearRelu {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        // In the second epoch, only units with a negative input are active.
        let sign = if cx.epoch() == 0 { 1.0 } else { -1.0 };
        Ok(self.relu.forward(&(self.layer.forward(x) * sign)).sum(None).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 0.0).into())
    }
}

#[test]
fn unit_is_dead_if_inactive_in_every_batch_of_epoch() -> Result<()> {
    let directory = create_temp_dir();
    let mut task = LinearRelu { layer: make_diagonal_linear(&[1.0; 4]), relu: nn::ReLU::new() };
    let data =
        make_row_loader(&[[1.0, -1.0, 0.0, -1.0], [-1.0, -1.0, 0.0, -1.0], [0.0, 1.0, 0.0, -1.0]]);
    create_saving_trainer(&directory)
        .max_epochs(2)
        .probe(Probe::dead_units())
        .fit(&mut task, data)?;
    assert_eq!(read_logged_metric(&directory, "dead_units/relu"), [(3, 0.5), (6, 0.25)]);
    assert_eq!(
        read_artifact(&directory, "dead_units/step-000003.csv"),
        "module,units,dead,which\nrelu,4,2,2 3\n"
    );
    Ok(())
}

#[test]
fn dead_units_counts_image_channels_and_reports_partial_epoch() -> Result<()> {
    let directory = create_temp_dir();
    let conv = nn::Conv2d::no_bias(1, 4, 1);
    conv.weight
        .update(|weight| *weight = Tensor::from_slice(&[1f32, -1.0, 2.0, 3.0]).view([4, 1, 1, 1]));
    let mut task = Minimize(nn::Sequential::new().then(conv).then(nn::ReLU::new()));
    let images = TensorDataset::new(Tensor::ones([6, 1, 3, 3], (Kind::Float, Device::Cpu)))?;
    create_saving_trainer(&directory)
        .max_steps(2)
        .probe(Probe::dead_units())
        .fit(&mut task, DataLoader::new(images, 2))?;
    assert_eq!(read_logged_metric(&directory, "dead_units/1"), [(2, 0.25)]);
    Ok(())
}

#[derive(Module)]
struct Sqrt(u8);

#[fulmen::forward]
impl Sqrt {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.sqrt()
    }
}

/// Calls `sqrt` twice. Only the second call can receive a negative input.
#[derive(Module)]
struct RepeatedSqrt {
    before: nn::Linear,
    sqrt: Sqrt,
    after: nn::Linear,
}

#[fulmen::forward]
impl RepeatedSqrt {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.after.forward(&self.sqrt.forward(&(self.sqrt.forward(&self.before.forward(x)) - 1.0)))
    }
}

/// Returns the only `first_non_finite` report of a run that fails with `expected_error`.
fn run_until_non_finite(
    direction: Direction,
    second_batch: f32,
    last_factor: f32,
    expected_error: &str,
) -> String {
    let directory = create_temp_dir();
    let mut task = Minimize(RepeatedSqrt {
        before: make_diagonal_linear(&[1.0]),
        sqrt: Sqrt(0),
        after: make_diagonal_linear(&[last_factor]),
    });
    let mut trainer =
        create_saving_trainer(&directory).probe(Probe::first_non_finite().direction(direction));
    assert_fails(
        trainer.fit(&mut task, make_row_loader(&[[4.0], [second_batch]])),
        &[expected_error],
    );
    let get_only_entry = |parent: &Path| {
        let [entry] = &Vec::from_iter(fs::read_dir(parent).unwrap())[..] else {
            panic!("expected exactly one entry in {}", parent.display())
        };
        entry.as_ref().unwrap().path()
    };
    let reports = directory.path().join("artifacts/first_non_finite");
    fs::read_to_string(get_only_entry(&get_only_entry(&reports))).unwrap()
}

#[test]
fn first_non_finite_value_is_reported_even_if_step_fails() {
    let from_module = run_until_non_finite(Direction::Forward, 0.25, 1.0, "the loss is NaN");
    assert!(
        from_module.contains("value is at `sqrt` (Sqrt) in epoch 0, after 1 steps, at batch 1"),
        "{from_module}"
    );
    assert!(from_module.contains("its own computation"), "{from_module}");
    let from_input =
        run_until_non_finite(Direction::Forward, f32::INFINITY, 1.0, "the loss is inf");
    assert!(from_input.contains("`before`") && from_input.contains("in the data"), "{from_input}");
    let from_weight = run_until_non_finite(Direction::Forward, 4.0, f32::NAN, "the loss is NaN");
    assert!(
        from_weight.contains("`after`") && from_weight.contains("are not: `weight`"),
        "{from_weight}"
    );
    let from_backward =
        run_until_non_finite(Direction::Gradient, 1.0, 1.0, "the gradient of `before.weight`");
    assert!(
        from_backward.contains("gradient is at `sqrt`") && from_backward.contains("its own"),
        "{from_backward}"
    );
}

const BLUE: [u8; 3] = [33, 102, 172];
const WHITE: [u8; 3] = [247, 247, 247];
const RED: [u8; 3] = [178, 24, 43];
const GREEN: [u8; 3] = [0, 200, 0];

/// Run-length encodes the pixel row `row` of `image`, omitting the background color.
fn encode_row_runs(image: &Image, row: usize) -> Vec<([u8; 3], usize)> {
    let (pixels, _) = image.rgb().as_chunks::<3>();
    let row = pixels.chunks(image.size().0 as usize).nth(row).unwrap();
    let runs = row.chunk_by(|a, b| a == b).map(|run| (run[0], run.len()));
    runs.filter(|(color, _)| *color != pixels[0]).collect()
}

#[test]
fn heat_map_upscales_tiles_and_uses_diverging_palette() -> Result<()> {
    let kernels =
        Tensor::from_slice(&[-2.0, 0.0, 2.0, 2.0, f64::NAN, -2.0, 2.0, 2.0]).view([2, 2, 1, 2]);
    let image = heat_map(&kernels)?;
    assert_eq!(encode_row_runs(&image, 20), [(BLUE, 48), (WHITE, 48), (RED, 96)]);
    assert_eq!(encode_row_runs(&image, 80), [(GREEN, 48), (BLUE, 48), (RED, 96)]);
    Ok(())
}

#[test]
fn heat_map_renders_any_shape_and_downsampling_preserves_extremum() -> Result<()> {
    let zeros = |shape: &[i64]| Tensor::zeros(shape, (Kind::Float, Device::Cpu));
    let shapes: [&[i64]; 7] =
        [&[], &[5], &[3, 900], &[7, 2, 3], &[9, 4, 1, 1], &[2, 2, 2, 3, 3], &[5, 1, 900, 2]];
    for shape in shapes {
        let image = heat_map(&zeros(shape))?;
        assert!(image.size().0.max(image.size().1) < 2400, "{shape:?}");
        assert!(encode_row_runs(&image, 12).iter().all(|(color, _)| *color == WHITE), "{shape:?}");
    }
    let wide = zeros(&[1, 50_000]);
    wide.get(0).get(31_337).copy_(&Tensor::from(-1e-9));
    assert!(encode_row_runs(&heat_map(&wide)?, 12).contains(&(BLUE, 1)));
    assert_fails(heat_map(&zeros(&[0, 3])), &["cannot render an empty tensor"]);
    Ok(())
}
