"""Tests of check_imports.py on temporary workspaces. Usage: python3 .ci/test_check_imports.py"""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import check_imports

ROOT_SOURCE = """
mod a;
mod b;
mod c;
pub use b::{Defined, Defined as Renamed, Foreign, Forwarded};
pub use c::Generated;
pub use self::c::nested::*;
pub use other_crate::{External, c, glob::*};
fn root_function() {}
"""
MODULE_SOURCES = {
    "b.rs": "pub struct Defined; pub use other_crate::Foreign; pub use crate::c::Forwarded;",
    "c/mod.rs": "pub mod nested; pub enum Forwarded { Variant } generate!(Generated);",
    "c/nested.rs": "pub fn globbed() {}",
}


class CheckImportsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.workspace = Path(self.enterContext(tempfile.TemporaryDirectory()))
        manifest = '[workspace]\nmembers = ["crates/*"]\nresolver = "2"\n'
        (self.workspace / "Cargo.toml").write_text(manifest)

    def write_crate(self, name: str, sources: dict[str, str], dependencies: str = "") -> Path:
        directory = self.workspace / "crates" / name
        for file_name, source in {"lib.rs": "", **sources}.items():
            file = directory / "src" / file_name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        package = f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n'
        (directory / "Cargo.toml").write_text(package + dependencies)
        return directory

    def run_script(self, *crate_names: str) -> tuple[int, str]:
        command = [sys.executable, check_imports.__file__, *crate_names]
        result = subprocess.run(command, cwd=self.workspace, capture_output=True, text=True)
        self.assertEqual(result.stderr, "")
        return result.returncode, result.stdout

    def assert_imports(self, cases: dict[str, str]) -> None:
        """Each key is the source of module `a`; its value lists the modules that it imports."""
        for source, expected in cases.items():
            with self.subTest(source=source):
                sources = {"lib.rs": ROOT_SOURCE, "a.rs": source, **MODULE_SOURCES}
                crate = check_imports.Crate(self.write_crate("sample", sources) / "src/lib.rs")
                self.assertEqual(sorted(crate.build_import_graph()["a"]), expected.split())

    def test_crate_and_super_paths_are_imports(self) -> None:
        self.assert_imports(
            {
                "use crate::b;": "b",
                "use crate::b::*;": "b",
                "use crate::{b::{self, Defined as D}, c::nested,};": "b c",
                "use super::{a, c};": "c",
                "fn f() { crate::b::g::<crate::c::T>(); }": "b c",
                "macro_rules! m { () => { use $crate::b::T; $crate::c::f() } }": "b c",
                "mod inner { use super::b; use super::super::c; }": "c",
                "mod inner {} use super::b;": "b",
                "use crate as root; pub(crate) fn f() {}": "",
                "#[crate::c] impl T {}": "",
            }
        )

    def test_reexports_resolve_to_defining_module(self) -> None:
        self.assert_imports(
            {
                "use crate::Defined;": "b",
                "fn f() { super::Renamed::new(); }": "b",
                "use crate::Forwarded::Variant;": "c",
                "use crate::Generated;": "c",
                "use crate::globbed;": "c",
                "use crate::{External, Foreign, FromForeignGlob, root_function};": "",
                "use crate::*;": "",
            }
        )

    def test_comments_and_literals_are_ignored(self) -> None:
        sources = [
            "// crate::b::T\n/// [`crate::b::T`]\n",
            "/* /* nested */ crate::b::T */",
            r'const S: &str = "\" crate::b::T // \\";',
            'const S: &str = r#"" crate::b::T "#;',
            """const C: [char; 3] = ['"', '\\'', '}'];""",
            "fn f<'a>(x: &'a str) {}",
        ]
        self.assert_imports(
            {f'{source} use crate::c; const E: &str = "";': "c" for source in sources}
        )

    def test_test_modules_are_ignored(self) -> None:
        self.assert_imports(
            {
                "#[cfg(test)] mod tests { fn f() {} use crate::b; } use crate::c;": "c",
                "#[cfg(test)] #[allow(unused)] pub(crate) mod tests; use crate::c;": "c",
                "#[cfg(all(test, unix))] mod tests { use crate::b; }": "",
                "#[cfg(not(test))] mod real { use crate::b; }": "b",
                '#[cfg(any(test, feature = "fake"))] mod fake { use crate::b; }': "b",
            }
        )

    def test_cycle_is_reported_with_location_of_each_edge(self) -> None:
        sources = {
            "main.rs": "mod a; mod b; mod c;",
            "a.rs": "/* 1\n2 */\nuse crate::{\n    b,\n};",
            "b.rs": "mod nested;",
            "b/nested.rs": 'const S: &str = "1\n2";\nuse crate::c::T;',
            "c.rs": "use super::a;",
        }
        self.write_crate("sample", sources)
        expected = (
            "sample: import cycle: a -> b -> c -> a\n"
            "  crates/sample/src/a.rs:4: a imports b\n"
            "  crates/sample/src/b/nested.rs:3: b imports c\n"
            "  crates/sample/src/c.rs:1: c imports a\n"
        )
        self.assertEqual(self.run_script("sample"), (1, expected))
        self.write_crate("sample", {**sources, "c.rs": ""})
        self.assertEqual(self.run_script("sample")[0], 0)

    def test_declaration_order_applies_to_engine_only(self) -> None:
        sources = {"lib.rs": "mod base; mod api;", "base.rs": "use crate::api;", "api.rs": ""}
        self.write_crate("sample", sources)
        self.write_crate("fulmen-engine", sources)
        status, output = self.run_script("sample", "fulmen-engine")
        self.assertEqual(status, 1)
        self.assertIn("fulmen-engine: `api` is declared after `base`", output)
        self.assertNotIn("sample", output)
        self.write_crate("fulmen-engine", {**sources, "lib.rs": "mod api; mod base;"})
        self.assertEqual(self.run_script("fulmen-engine")[0], 0)

    def test_transitive_dependency_on_torch_sys_fails(self) -> None:
        self.write_crate("torch-sys", {})
        self.write_crate("tch", {}, '[dependencies]\ntorch-sys.path = "../torch-sys"')
        for name in check_imports.LIBTORCH_FREE_CRATES:
            self.write_crate(name, {})
        self.assertEqual(self.run_script()[0], 0)
        for dependencies in (
            '[dependencies]\ntch = { path = "../tch", optional = true }',
            '[dev-dependencies]\ntch.path = "../tch"',
        ):
            self.write_crate("fulmen-kernels", {}, dependencies)
            status, output = self.run_script()
            self.assertEqual(status, 1)
            self.assertRegex(output, r"\Afulmen-kernels: depends on torch-sys.*\n\Z")

    def test_missing_required_crate_fails(self) -> None:
        self.write_crate("sample", {})
        status, output = self.run_script()
        self.assertEqual(status, 1)
        self.assertIn("crates/fulmen-engine has no src/lib.rs", output)


if __name__ == "__main__":
    unittest.main()
