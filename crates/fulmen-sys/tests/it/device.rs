use fulmen_sys::device;
use tch::Device;

#[test]
fn device_name_identifies_the_cpu_and_rejects_a_missing_gpu() {
    assert_eq!(device::name(Device::Cpu).unwrap(), "CPU");
    let message = device::name(Device::Cuda(4096)).unwrap_err().to_string();
    assert!(message.contains("driver"), "{message}");
}
