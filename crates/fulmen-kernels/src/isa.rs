//! Selection of the instruction set.

use std::sync::OnceLock;

/// An instruction set that the kernels are compiled for and that this processor supports.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// AVX2 with FMA.
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    /// AVX-512 F, BW, CD, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    /// AVX-512's vector width in portable Rust, so that any processor can test the 16-lane code.
    #[cfg(feature = "emulation")]
    Emulated,
}

static SELECTED: OnceLock<Option<Isa>> = OnceLock::new();

#[cfg(feature = "emulation")]
thread_local! {
    pub(crate) static IS_EMULATED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Isa {
    /// Returns the process's instruction set, or `None` if the kernels use their slow scalar code.
    /// The default is the widest that the processor supports.
    #[inline]
    pub fn current() -> Option<Self> {
        Self::get_or_select(|| "AVX512".into())
    }

    /// Like [`current`](Self::current), but the process's first call of either selects at most the
    /// instruction set that `get_limit` names: `AVX512`, `AVX2`, or any other string for none.
    #[inline]
    pub fn get_or_select(get_limit: impl FnOnce() -> String) -> Option<Self> {
        #[cfg(feature = "emulation")]
        if IS_EMULATED.get() {
            return Some(Self::Emulated);
        }
        *SELECTED.get_or_init(|| Self::detect_widest(&get_limit()))
    }

    fn detect_widest(limit: &str) -> Option<Self> {
        match limit {
            // Unoptimised, the kernels are about 100 times slower than libtorch's.
            _ if !cfg!(optimised) || cfg!(debug_assertions) => None,
            #[cfg(target_arch = "x86_64")]
            "AVX2" => pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            "AVX512" => {
                pulp::x86::V4::try_new().map(Self::Avx512).or_else(|| Self::detect_widest("AVX2"))
            }
            _ => None,
        }
    }

    /// Enables or disables [`Isa::Emulated`] for kernels that this thread calls.
    #[cfg(feature = "emulation")]
    pub fn set_emulated(is_emulated: bool) {
        IS_EMULATED.set(is_emulated);
    }

    /// Whether the kernels can use AVX-512 BF16.
    pub fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let Self::Avx512(_) = self {
            return is_x86_feature_detected!("avx512bf16");
        }
        false
    }

    /// Whether the processor has AMX matrix units for bfloat16, which these kernels do not use.
    pub fn has_amx(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.has_bf16() {
            // Stable Rust cannot detect this CPUID bit by name.
            static AMX_BF16: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
                std::arch::x86_64::__cpuid_count(7, 0).edx >> 22 & 1 == 1
            });
            return *AMX_BF16;
        }
        false
    }
}
