//! Compares the kernels with scalar loops in f64. `fulmen-sys` also compares them with libtorch.

use fulmen_kernels::conv::Conv;
use fulmen_kernels::gemm::{Addend, multiply_in_parallel};
use fulmen_kernels::pooling::Window;
use fulmen_kernels::{Matrix, MatrixMut, ThreadPool, embedding, layer_norm, softmax};
use std::sync::atomic::{AtomicUsize, Ordering};

/// A pool that spawns one thread per task.
struct ScopedThreads {
    thread_count: usize,
    max_task_count: AtomicUsize,
}

impl ScopedThreads {
    fn new(thread_count: usize) -> Self {
        Self { thread_count, max_task_count: AtomicUsize::new(1) }
    }
}

impl ThreadPool for ScopedThreads {
    fn thread_count(&self) -> usize {
        self.thread_count
    }

    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.max_task_count.fetch_max(task_count, Ordering::Relaxed);
        std::thread::scope(|scope| {
            for index in 0..task_count {
                scope.spawn(move || task(index));
            }
        });
    }
}

fn generate_values(length: usize, seed: usize) -> Vec<f32> {
    (0..length).map(|i| ((i * 7919 + seed * 104_729) % 2003) as f32 / 1001.0 - 1.0).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], get_expected: impl Fn(usize) -> f64) {
    for (i, &actual) in actual.iter().enumerate() {
        let expected = get_expected(i);
        let error = (f64::from(actual) - expected).abs() / expected.abs().max(1.0);
        assert!(error < 5e-5, "element {i}: expected {expected}, got {actual}");
    }
}

#[test]
fn gemm_matches_loops_and_is_independent_of_thread_count() {
    let (rows, depth, columns) = (67, 301, 45);
    let (left, right) = (generate_values(rows * depth, 1), generate_values(columns * depth, 2));
    let bias = generate_values(columns, 3);
    let [parallel, serial] = [3, 1].map(|thread_count| {
        let (threads, mut output) = (ScopedThreads::new(thread_count), vec![0.0; rows * columns]);
        multiply_in_parallel(
            &threads,
            Matrix::dense(&left, [rows, depth]),
            Matrix::dense(&right, [columns, depth]).transposed(),
            Addend::Bias(&bias),
            MatrixMut::dense(&mut output, [rows, columns]),
        );
        assert_eq!(threads.max_task_count.into_inner(), thread_count);
        output
    });
    assert_eq!(parallel, serial);
    assert_close(&serial, |i| {
        let (row, column) = (i / columns, i % columns);
        let terms =
            (0..depth).map(|k| f64::from(left[row * depth + k] * right[column * depth + k]));
        terms.sum::<f64>() + f64::from(bias[column])
    });
}

#[test]
fn im2col_and_winograd_convolutions_match_loops() {
    let (batch, filters, size) = (6, 9, 13);
    let window = Window { input: [size; 2], kernel: [3, 3], stride: [1, 1], padding: [1, 1] };
    for channels in [2, 11] {
        let conv = Conv { batch, channels, filters, window, pool: None, rounds_to_bf16: false };
        let x = generate_values(batch * channels * size * size, 1);
        let weight = generate_values(filters * channels * 9, 2);
        let (threads, mut y) = (ScopedThreads::new(2), vec![0.0; batch * filters * size * size]);
        assert!(conv.is_faster_than_libtorch(&threads));
        conv.forward(&threads, &x, &weight, None, &mut y, None);
        assert_close(&y, |i| {
            let (plane, row, column) = (i / (size * size), i / size % size, i % size);
            let terms = (0..channels * 9).filter_map(|tap| {
                let row = (row + tap / 3 % 3).checked_sub(1).filter(|&row| row < size)?;
                let column = (column + tap % 3).checked_sub(1).filter(|&column| column < size)?;
                let pixel =
                    x[((plane / filters * channels + tap / 9) * size + row) * size + column];
                Some(f64::from(pixel * weight[plane % filters * channels * 9 + tap]))
            });
            terms.sum()
        });
    }
}

#[test]
fn layer_norm_matches_loops() {
    let width = 37;
    let [x, weight, bias] = [(400 * width, 1), (width, 2), (width, 3)]
        .map(|(length, seed)| generate_values(length, seed));
    let mut y = vec![0.0; x.len()];
    layer_norm::forward(&ScopedThreads::new(2), &x, [&weight, &bias], 1e-3, &mut y);
    assert_close(&y, |i| {
        let row = || x[i / width * width..][..width].iter().map(|&value| f64::from(value));
        let mean = row().sum::<f64>() / width as f64;
        let variance = row().map(|value| (value - mean).powi(2)).sum::<f64>() / width as f64;
        let normalized = (f64::from(x[i]) - mean) / (variance + 1e-3).sqrt();
        normalized * f64::from(weight[i % width]) + f64::from(bias[i % width])
    });
}

#[test]
fn cross_entropy_matches_loops_and_ignores_negative_targets() {
    let (class_count, targets) = (19, [4, -100, 18]);
    let logits = generate_values(targets.len() * class_count, 1);
    let mut grad = vec![f32::NAN; logits.len()];
    let loss = softmax::cross_entropy(&ScopedThreads::new(2), &logits, &targets, Some(&mut grad));
    let compute_probability = |i: usize| {
        let row = &logits[i / class_count * class_count..][..class_count];
        f64::from(logits[i]).exp() / row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>()
    };
    let likelihood = compute_probability(4) * compute_probability(2 * class_count + 18);
    assert_close(&[loss as f32], |_| -likelihood.ln());
    assert_close(&grad, |i| match targets[i / class_count] {
        -100 => 0.0,
        target => compute_probability(i) - f64::from(target as usize == i % class_count),
    });
}

#[test]
fn embedding_gradient_sums_repeated_indices() {
    let (grad, mut grad_table) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [f32::NAN; 6]);
    embedding::backward(&ScopedThreads::new(2), &grad, 2, &[2, 0, 2], &mut grad_table);
    assert_eq!(grad_table, [3.0, 4.0, 0.0, 0.0, 6.0, 8.0]);
}
