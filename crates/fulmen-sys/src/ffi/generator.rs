//! The thread-local random number generator, which the shim requests for each random op.

use crate::ffi;
use cxx::UniquePtr;
use std::cell::RefCell;
use std::ptr;

pub enum Stream {
    /// The thread uses libtorch's global generator.
    Global,
    /// Seeded but unused, so the generator's 2.5 kB state is not initialised yet.
    Pending(u64),
    Started(UniquePtr<ffi::Generator>),
}

thread_local! {
    pub static STREAM: RefCell<Stream> = const { RefCell::new(Stream::Global) };
}

/// Returns the generator for an op without a `generator` argument, or null for libtorch's global
/// one.
pub(crate) fn thread_generator() -> *const ffi::Generator {
    let current = |stream: &RefCell<Stream>| {
        let stream = &mut *stream.borrow_mut();
        if let Stream::Pending(seed) = *stream {
            *stream = Stream::Started(ffi::filled_generator(seed, &expand_seed(seed)));
        }
        match stream {
            Stream::Started(generator) => generator.as_ptr(),
            _ => ptr::null(),
        }
    };
    STREAM.try_with(current).unwrap_or(ptr::null())
}

/// Expands a seed with SplitMix64, whose outputs never repeat, so the state is never all zero.
fn expand_seed(seed: u64) -> [u32; 624] {
    let mix = |mut z: u64| {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    // Without this mix, seeds that differ by the increment would give shifted copies of one state.
    let mut counter = mix(seed);
    let mut state = [0; 624];
    for pair in state.chunks_exact_mut(2) {
        counter = counter.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = mix(counter);
        pair.copy_from_slice(&[bits as u32, (bits >> 32) as u32]);
    }
    state
}
