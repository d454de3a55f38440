//! Runs of format version 1 resume on data that new runs read differently or reject.

use fulmen::Checkpoint;

use crate::shell::{Shell, get_fixture_path};

#[test]
fn stored_runs_keep_their_interpretation_of_the_data() {
    let (shell, directory) = (Shell::new(), get_fixture_path("version-1-readers"));
    for (name, data) in [
        ("images", "images"),
        ("text", "text.txt"),
        ("offset", "offset.npz"),
        ("sparse", "sparse.npz"),
    ] {
        let stored = std::fs::read(directory.join(format!("{name}-stored.safetensors"))).unwrap();
        shell.write(&format!("{name}/checkpoints/last.safetensors"), stored);
        let data_path = directory.join(data);
        shell.run_ok(&format!(
            "fit --run_dir {name} --trainer.max_epochs 2 --data.path {}",
            data_path.display()
        ));
        let expected =
            Checkpoint::read(directory.join(format!("{name}-expected.safetensors"))).unwrap();
        for (key, weight) in shell.read_last_checkpoint(name).weights {
            // Other instruction sets round differently.
            assert!(weight.allclose(&expected.weights[&key], 1e-5, 1e-6, false), "{name}: {key}");
        }
    }
}
