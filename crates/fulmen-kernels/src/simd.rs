//! f32 vectors with operators, and dispatch on the instruction set.

use pulp::Simd;
use std::ops::{Add, Deref, DerefMut, Div, Mul, Sub};

/// Defines a function whose body is compiled once per instruction set. The body gets the
/// instruction set as the type `S` and as the token before the semicolon, which callers omit.
/// Functions and closures that it calls with vectors must be `#[inline(always)]`.
macro_rules! vectorized {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident(
        $simd:ident; $($argument:ident: $kind:ty),* $(,)?
    ) $(-> $result:ty)? $body:block) => {
        $(#[$attribute])*
        $visibility fn $name($($argument: $kind),*) $(-> $result)? {
            use $crate::Isa;
            #[inline(always)]
            fn generic<S: pulp::Simd>($simd: S, $($argument: $kind),*) $(-> $result)? $body
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2(simd: pulp::x86::V3, $($argument: $kind),*) $(-> $result)? {
                generic(simd, $($argument),*)
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl")]
            fn avx512(simd: pulp::x86::V4, $($argument: $kind),*) $(-> $result)? {
                generic(simd, $($argument),*)
            }
            match Isa::current() {
                // SAFETY: pulp creates these tokens only if the processor has the target features.
                #[cfg(target_arch = "x86_64")]
                Some(Isa::Avx2(simd)) => unsafe { avx2(simd, $($argument),*) },
                #[cfg(target_arch = "x86_64")]
                Some(Isa::Avx512(simd)) => unsafe { avx512(simd, $($argument),*) },
                #[cfg(feature = "emulation")]
                Some(Isa::Emulated) => generic(pulp::Scalar512b, $($argument),*),
                _ => generic(pulp::Scalar, $($argument),*),
            }
        }
    };
}
pub(crate) use vectorized;

vectorized! {
    /// Rounds `count` up to a multiple of the lane count.
    pub fn round_to_lanes(_simd; count: usize) -> usize {
        count.next_multiple_of(S::F32_LANES)
    }
}

#[derive(Clone, Copy)]
pub struct Vector<S: Simd>(S, S::f32s);

#[derive(Clone, Copy)]
pub struct Mask<S: Simd>(S, S::m32s);

macro_rules! operators {
    ($($name:ident::$method:ident => $op:ident),*) => {$(
        impl<S: Simd> $name for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$op(self.1, other.1))
            }
        }

        impl<S: Simd> $name<f32> for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::splat(self.0, other))
            }
        }
    )*};
}
operators!(Add::add => add_f32s, Sub::sub => sub_f32s, Mul::mul => mul_f32s, Div::div => div_f32s);

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// # Safety
    /// `from` must be valid for reading one vector.
    #[inline(always)]
    pub unsafe fn read(simd: S, from: *const f32) -> Self {
        Self(simd, unsafe { from.cast::<S::f32s>().read_unaligned() })
    }

    /// # Safety
    /// `to` must be valid for writing one vector.
    #[inline(always)]
    pub unsafe fn write(self, to: *mut f32) {
        unsafe { to.cast::<S::f32s>().write_unaligned(self.1) }
    }

    /// A vector of the same type with `value` in each lane.
    #[inline(always)]
    pub fn splat_like(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    /// `self * factor + term`, fused.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.1, term.1))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt_f32s(self.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    /// NaN propagation is unspecified.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn less_than(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.less_than_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn less_equal(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.less_than_or_equal_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn equal(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.equal_f32s(self.1, other.1))
    }

    /// The lanes where `self > other` or `self` is NaN, which is PyTorch's test for a new maximum.
    #[inline(always)]
    pub fn is_greater_or_nan(self, other: Self) -> Mask<S> {
        Mask(self.0, self.0.or_m32s(other.less_than(self).1, self.0.not_m32s(self.equal(self).1)))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    #[inline(always)]
    pub fn reduce_max(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// Evaluates the polynomial with `coefficients`, ordered from the highest degree.
    #[inline(always)]
    pub fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.splat_like(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, self.splat_like(coefficient));
        }
        value
    }

    /// `e^self` for `self ≤ 0`, by the method of Cephes' `expf`. Subnormal results are zero.
    #[inline(always)]
    pub fn exp_of_negative(self) -> Self {
        // Adding this constant rounds to an integer n and leaves n + 127 in the low mantissa bits.
        const ROUNDING_BIAS: f32 = 12_582_912.0 + 127.0;
        let simd = self.0;
        let shifted =
            self.mul_add(self.splat_like(std::f32::consts::LOG2_E), self.splat_like(ROUNDING_BIAS));
        let n = shifted - ROUNDING_BIAS;
        let remainder = n.mul_add(
            self.splat_like(2.121_944_4e-4),
            n.mul_add(self.splat_like(-0.693_359_4), self),
        );
        let series =
            [1.987_569_1e-4, 1.398_2e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5, 1.0, 1.0];
        let bits =
            simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(shifted.1), simd.splat_u32s(23));
        let value = remainder.polynomial(series) * Self(simd, simd.transmute_f32s_u32s(bits));
        self.less_than(self.splat_like(-87.0)).select(self.splat_like(0.0), value)
    }
}

/// The multiply-accumulate instruction of the GEMM microkernel.
pub trait MultiplyAdd<S: Simd>: Copy {
    fn add(self, left: Vector<S>, right: Vector<S>, sums: Vector<S>) -> Vector<S>;
}

/// Each lane is an f32.
#[derive(Clone, Copy)]
pub struct F32Lanes;

impl<S: Simd> MultiplyAdd<S> for F32Lanes {
    #[inline(always)]
    fn add(self, left: Vector<S>, right: Vector<S>, sums: Vector<S>) -> Vector<S> {
        left.mul_add(right, sums)
    }
}

/// Each operand lane is a [bfloat16 pair](crate::bfloat16). A value proves AVX-512 BF16 support.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Bf16Pairs(pub pulp::x86::V4, ());

#[cfg(target_arch = "x86_64")]
impl Bf16Pairs {
    pub fn new() -> Option<Self> {
        let Some(isa @ crate::Isa::Avx512(simd)) = crate::Isa::current() else { return None };
        isa.has_bf16().then_some(Self(simd, ()))
    }
}

#[cfg(target_arch = "x86_64")]
impl MultiplyAdd<pulp::x86::V4> for Bf16Pairs {
    #[inline(always)]
    fn add(
        self,
        left: Vector<pulp::x86::V4>,
        right: Vector<pulp::x86::V4>,
        sums: Vector<pulp::x86::V4>,
    ) -> Vector<pulp::x86::V4> {
        use pulp::{cast, f32x16};
        use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};
        // SAFETY: `self` proves that the instruction is supported, and any bit pattern is a valid
        // pair.
        let sums = unsafe {
            let left = std::mem::transmute::<f32x16, __m512bh>(left.1);
            _mm512_dpbf16_ps(cast(sums.1), left, std::mem::transmute::<f32x16, __m512bh>(right.1))
        };
        Vector(self.0, cast(sums))
    }
}

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub fn select(self, set: Vector<S>, clear: Vector<S>) -> Vector<S> {
        Vector(self.0, self.0.select_f32s(self.1, set.1, clear.1))
    }
}

/// The index range of a slice that one vector covers. Only the last span can be partial.
#[derive(Clone, Copy)]
pub struct Span<S> {
    simd: S,
    start: usize,
    length: usize,
}

/// Runs a block for each [`Span`] of a slice of the given length.
macro_rules! for_spans {
    ($span:ident in ($simd:expr, $length:expr) $body:block) => {{
        use $crate::simd::Span;
        let (length, mut start) = ($length, 0);
        while start + S::F32_LANES <= length {
            let $span = Span::new($simd, start, S::F32_LANES);
            $body
            start += S::F32_LANES;
        }
        if start < length {
            let $span = Span::new($simd, start, length - start);
            $body
        }
    }};
}
pub(crate) use for_spans;

impl<S: Simd> Span<S> {
    #[inline(always)]
    pub fn new(simd: S, start: usize, length: usize) -> Self {
        Self { simd, start, length }
    }

    /// Lanes past the span's end are zero.
    #[inline(always)]
    pub fn load(self, from: &[f32]) -> Vector<S> {
        let from = &from[self.start..self.start + self.length];
        if self.length == S::F32_LANES {
            // SAFETY: the slice has the length of one vector.
            return unsafe { Vector::read(self.simd, from.as_ptr()) };
        }
        Vector(self.simd, self.simd.partial_load_f32s(from))
    }

    #[inline(always)]
    pub fn store(self, to: &mut [f32], value: Vector<S>) {
        let to = &mut to[self.start..self.start + self.length];
        if self.length == S::F32_LANES {
            // SAFETY: the slice has the length of one vector.
            return unsafe { value.write(to.as_mut_ptr()) };
        }
        self.simd.partial_store_f32s(to, value.1);
    }

    /// `value` with `fill` in the lanes past the span's end.
    #[inline(always)]
    pub fn mask_tail(self, value: Vector<S>, fill: f32) -> Vector<S> {
        if self.length == S::F32_LANES {
            return value;
        }
        let in_bounds = self.simd.mask_between_m32s(0, self.length as u32).mask();
        Mask(self.simd, in_bounds).select(value, value.splat_like(fill))
    }
}

/// The number of floats in a cache line.
pub const CACHE_LINE: usize = 16;

/// A scratch buffer that is aligned to a cache line.
#[derive(Default)]
pub struct Scratch {
    values: Vec<f32>,
    start: usize,
}

impl Scratch {
    pub fn zeros(length: usize) -> Self {
        let mut values = vec![0.0; length + CACHE_LINE];
        let start = values.as_ptr().align_offset(CACHE_LINE * size_of::<f32>()).min(CACHE_LINE);
        values.truncate(start + length);
        Self { values, start }
    }
}

impl Deref for Scratch {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}
