//! Incremental software prefetch of a matrix, interleaved with computation.

use crate::matrix::Matrix;
use crate::simd::CACHE_LINE;

pub struct Prefetch {
    /// The start of the next contiguous run of values.
    run: *const f32,
    runs_left: usize,
    run_length: usize,
    run_stride: usize,
    runs_per_step: usize,
}

impl Prefetch {
    #[inline(always)]
    pub fn new(matrix: Option<Matrix>, steps: usize) -> Self {
        let matrix = matrix.map(|m| if m.strides()[1] == 1 { m } else { m.transposed() });
        let [runs_left, run_length] = matrix.map_or([0, 0], |m| m.shape());
        Self {
            run: matrix.map_or(std::ptr::null(), |m| m.as_ptr()),
            runs_left,
            run_length,
            run_stride: matrix.map_or(0, |m| m.strides()[0]),
            runs_per_step: runs_left.div_ceil(steps),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let runs = self.runs_per_step.min(self.runs_left);
        for _ in 0..runs {
            (0..self.run_length.div_ceil(CACHE_LINE))
                .for_each(|line| prefetch_line(self.run.wrapping_add(line * CACHE_LINE)));
            self.run = self.run.wrapping_add(self.run_stride);
        }
        self.runs_left -= runs;
    }
}

#[inline(always)]
pub fn prefetch_line(_address: *const f32) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
