//! Selects the device and the number of threads.

use crate::{Accelerator, Context, Device, Error, Precision, Result, TrainerOptions};
use fulmen_engine::config_error;
use fulmen_sys::threads::ThreadLimit;

/// Sets the thread count of the calling thread, until the result is dropped.
pub(super) fn limit_threads(options: &TrainerOptions) -> ThreadLimit {
    fulmen_sys::tune_process();
    // libtorch counts the node's cores, not those that a container or `taskset` allows.
    let allowed = std::thread::available_parallelism().map_or(i32::MAX, |cores| cores.get() as i32);
    let default = tch::get_num_threads().min(allowed);
    fulmen_sys::threads::limit_to(options.num_threads.map_or(default, |threads| threads as i32))
}

/// Selects and configures the run's device.
pub(super) fn prepare_device(cx: &mut Context) -> Result<Device> {
    let device = select_device(cx)?;
    if device.is_cuda() {
        fulmen_sys::device::set_current(device)?;
        fulmen_sys::device::set_deterministic(cx.options().deterministic);
    }
    let is_half = !matches!(cx.options().precision, Precision::True32 | Precision::True64);
    if is_half && device == Device::Cpu && lacks_half_precision() {
        cx.notice("This processor has no instructions for half precision, so `32-true` is faster.");
    }
    Ok(device)
}

fn lacks_half_precision() -> bool {
    // Processors with AMX have this too.
    #[cfg(target_arch = "x86_64")]
    return !is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn select_device(cx: &mut Context) -> Result<Device> {
    let accelerator = cx.options().accelerator;
    match accelerator {
        Accelerator::Tpu | Accelerator::Ipu => {
            return Err(config_error!(
                "TPUs and IPUs need Python packages (torch_xla and PopTorch) that libtorch does not include: \
                 set `accelerator` to cpu, cuda or mps"
            ));
        }
        Accelerator::Auto | Accelerator::Mps if tch::utils::has_mps() => {
            cx.notice("On MPS, random operations are not seeded by position, so a resume that uses them is not exact.");
            return Ok(Device::Mps);
        }
        Accelerator::Mps => {
            return Err(config_error!(
                "`accelerator` is mps, which needs a Mac with an Apple processor"
            ));
        }
        Accelerator::Cpu => return Ok(Device::Cpu),
        Accelerator::Auto if !fulmen_sys::cuda::has_driver() => return Ok(Device::Cpu),
        _ => {}
    }
    let cause = match fulmen_sys::cuda::load() {
        Ok(0) => "CUDA reports no GPU".to_owned(),
        Ok(count) => {
            return cx
                .options()
                .devices
                .select_gpu(cx.group().world().local_rank, count)
                .map(Device::Cuda);
        }
        Err(error) => format!("{error:#}"),
    };
    if accelerator == Accelerator::Cuda {
        return Err(config_error!(
            "`accelerator` is cuda, but {cause}. `cargo fulmen doctor` prints a diagnosis"
        ));
    }
    cx.notice(format!("This node has an NVIDIA driver, but the run uses the CPU: {cause}. `cargo fulmen doctor` prints a diagnosis."));
    Ok(Device::Cpu)
}

/// Names the option to change, for the libtorch errors that an option causes.
pub(super) fn add_advice(error: Error) -> Error {
    let cause = error.root_cause().to_string();
    if cause.contains("out of memory") || cause.contains("can't allocate memory") {
        error.context(
            "the device is out of memory: lower `batch_size` and raise `accumulate_grad_batches` by the same factor, \
             which gives the same updates, or set `precision` to bf16-mixed",
        )
    } else if cause.contains("does not have a deterministic implementation") {
        error.context("an operation has no deterministic kernel on this GPU: avoid it, or set `deterministic` to false")
    } else {
        error
    }
}
