use fulmen_sys::{cuda, threads};

#[test]
fn thread_limit_is_thread_local_and_scoped() {
    let all = std::thread::spawn(tch::get_num_threads).join().unwrap();
    let guard = threads::limit_to_one();
    assert_eq!(tch::get_num_threads(), 1);
    assert_eq!(std::thread::spawn(tch::get_num_threads).join().unwrap(), all);
    drop(guard);
    assert_eq!(tch::get_num_threads(), all);
}

#[test]
fn cuda_load_returns_device_count_or_error() {
    match cuda::load() {
        Ok(count) => assert_eq!(count as i64, tch::Cuda::device_count()),
        Err(error) => assert!(error.to_string().contains("libtorch"), "{error}"),
    }
}

#[test]
fn libtorch_reports_version_and_cpu_capability() {
    assert!(fulmen_sys::libtorch_version().starts_with("2."));
    assert!(!fulmen_sys::cpu_capability().is_empty());
}
