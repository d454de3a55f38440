//! Run-time loading of `libtorch_cuda` and the NVIDIA driver, which are not linked.

use crate::{error::StripTrace, ffi};
use anyhow::{Context, Result, ensure};
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::{os::unix::ffi::OsStrExt, path::PathBuf};

const DRIVER_LIBRARY: &CStr = c"libcuda.so.1";

/// Loads `libtorch_cuda` from the directory of `libtorch_cpu` and returns the number of GPUs.
///
/// libtorch detects CUDA only once, so call this before the process's first backward pass.
pub fn load() -> Result<usize> {
    let library = find_libtorch_cpu()?.with_file_name("libtorch_cuda.so");
    ensure!(
        library.exists(),
        "{} is missing, so this libtorch runs on the CPU only; \
         `cargo fulmen setup --cuda` installs one with CUDA",
        library.display()
    );
    load_library(&CString::new(library.as_os_str().as_bytes())?)
        .context("cannot load libtorch_cuda")?;
    ensure!(
        ffi::cuda_is_registered().strip_trace()?,
        "libtorch was already initialized without CUDA in this process; \
         select the GPU before the first CPU training run"
    );
    ffi::cuda_device_count().strip_trace()
}

/// Whether the NVIDIA driver is installed. This does not load `libtorch_cuda`.
pub fn has_driver() -> bool {
    load_library(DRIVER_LIBRARY).is_ok()
}

/// The model name of GPU `index`, from the CUDA driver API.
pub(crate) fn query_gpu_name(index: usize) -> Result<String> {
    let driver = load_library(DRIVER_LIBRARY).context("cannot load the NVIDIA driver")?;
    let find_function = |name: &CStr| {
        // SAFETY: the handle comes from dlopen and is never closed.
        let function = unsafe { libc::dlsym(driver, name.as_ptr()) };
        ensure!(!function.is_null(), "the NVIDIA driver does not export {name:?}");
        Ok(function)
    };
    let check_status = |status: c_int| {
        ensure!(status == 0, "cannot query the name of GPU {index}: CUDA driver error {status}");
        Ok(())
    };
    let (mut device, mut name) = (0, [0u8; 256]);
    // SAFETY: cuda.h gives these signatures, and the length passed is that of `name`.
    unsafe {
        let init: extern "C" fn(u32) -> c_int = transmute(find_function(c"cuInit")?);
        let get_device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int =
            transmute(find_function(c"cuDeviceGet")?);
        let get_name: unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int =
            transmute(find_function(c"cuDeviceGetName")?);
        check_status(init(0))?;
        check_status(get_device(&mut device, index.try_into()?))?;
        check_status(get_name(name.as_mut_ptr(), name.len() as c_int, device))?;
    }
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
}

fn find_libtorch_cpu() -> Result<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: dladdr only looks the address up.
    let found = unsafe { libc::dladdr(ffi::libtorch_address() as *const _, info.as_mut_ptr()) };
    ensure!(found != 0, "cannot find the directory that libtorch was loaded from");
    // SAFETY: on success dladdr fills `info`, whose file name lives as long as the library.
    let name = unsafe { CStr::from_ptr(info.assume_init().dli_fname) };
    Ok(OsStr::from_bytes(name.to_bytes()).into())
}

/// Loads a library for the rest of the process.
fn load_library(name: &CStr) -> Result<*mut c_void> {
    // SAFETY: the libraries are NVIDIA's and libtorch's, and are never unloaded. After a failed
    // dlopen, dlerror returns this thread's message.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY);
        ensure!(!handle.is_null(), "{}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
        Ok(handle)
    }
}
