//! `init_weights` from a checkpoint passes that checkpoint's `data_info` to the data module.

use crate::shell::Shell;

const OPTIONS: &str = "--data ImageFolder --data.size 4 --model.hidden=[8]";
const INIT: &str = "--init_weights first/checkpoints/last.safetensors";

fn write_images(shell: &Shell, directory: &str, brightness: u8) {
    for index in 0..6 {
        let image = [&b"P6 4 4 255\n"[..], &[brightness + index; 48]].concat();
        shell.write(&format!("{directory}/{index}.ppm"), image);
    }
}

#[test]
fn init_weights_matches_image_classes_by_name() {
    let shell = Shell::new();
    write_images(&shell, "old/dark", 10);
    write_images(&shell, "old/light", 220);
    shell.run_ok(&format!(
        "fit {OPTIONS} --data.path old --run_dir first --trainer.max_epochs 20 \
         --optimizer Adam --optimizer.lr 0.02"
    ));

    // `light` is class 0 in this directory and class 1 in the checkpoint.
    write_images(&shell, "subset/test/light", 230);
    for devices in [1, 2] {
        let test = format!("test {OPTIONS} {INIT} --data.path subset --trainer.devices {devices}");
        assert_eq!(shell.run_json(&test)["test_acc"], 1.0);
    }

    write_images(&shell, "renamed/bright", 220);
    write_images(&shell, "renamed/dark", 10);
    let fit = format!("fit {OPTIONS} {INIT} --data.path renamed --run_dir second");
    shell.assert_fails(&fit, 1, &["`bright`"]);
}
