//! Listing of image files and class directories.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, bail, ensure};
use fulmen::Result;
use fulmen::data::images::{is_image, read_image};
use walkdir::{DirEntry, WalkDir};
use xxhash_rust::xxh3::Xxh3;

const SUPPORTED_FORMATS: &str = "JPEG, PNG, WebP, TIFF, BMP, GIF or PNM";
/// Extensions of images that `is_image` does not accept, and that must not be skipped like other files.
const UNSUPPORTED_EXTENSIONS: [&str; 18] = [
    "arw", "avif", "cr2", "cr3", "dcm", "dng", "exr", "hdr", "heic", "heif", "ico", "jp2", "jpe",
    "jxl", "nef", "psd", "svg", "tga",
];

/// The entries under `root` in name order, without hidden files and file managers' metadata.
fn walk_directory(root: &Path, max_depth: usize) -> Result<Vec<DirEntry>> {
    let is_visible = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_metadata = ["__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"].contains(&&*name);
        entry.depth() == 0 || !(name.starts_with('.') || is_metadata)
    };
    let entries = WalkDir::new(root).max_depth(max_depth).follow_links(true).sort_by_file_name();
    let entries = entries.into_iter().filter_entry(is_visible);
    entries.map(|entry| entry.map_err(|error| anyhow!("{error}"))).collect()
}

fn list_files(root: &Path, max_depth: usize) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    let entries = walk_directory(root, max_depth)?.into_iter();
    Ok(entries.filter(|entry| entry.file_type().is_file()).map(DirEntry::into_path))
}

pub(super) fn list_subdirectories(root: &Path) -> Result<BTreeSet<String>> {
    let entries = walk_directory(root, 1)?.into_iter();
    let get_name = |entry: DirEntry| {
        let name = entry.file_name().to_str().map(str::to_owned);
        name.with_context(|| format!("the directory name {:?} is not valid UTF-8", entry.path()))
    };
    entries.filter(|entry| entry.depth() == 1 && entry.file_type().is_dir()).map(get_name).collect()
}

/// Whether the directory itself contains an image, as opposed to its subdirectories.
pub(super) fn contains_images(directory: &Path) -> Result<bool> {
    Ok(list_files(directory, 1)?.any(|path| is_image(&path)))
}

/// The images of one split, or of `predict_path`.
#[derive(Default)]
pub(super) struct ImageFiles {
    pub paths: Vec<PathBuf>,
    /// Empty for images without classes.
    pub labels: Vec<i64>,
    /// Files that are not images, or that belong to no class.
    pub skipped: Vec<PathBuf>,
    /// A hash of the relative paths and sizes, so that a copy of the directory is the same data.
    pub fingerprint: u64,
}

impl ImageFiles {
    pub fn list_unlabelled(root: &Path) -> Result<Self> {
        let mut files = Self::default();
        files.add_directory(root)?;
        files.finish(root)
    }

    /// Lists a directory with one subdirectory per class. A class may have no images.
    pub fn list_labelled(root: &Path, classes: &[String]) -> Result<Self> {
        let (mut files, names) = (Self::default(), list_subdirectories(root)?);
        ensure!(!names.is_empty(), "{} needs a subdirectory for each class", root.display());
        for name in names {
            files.add_directory(&root.join(&name))?;
            match classes.iter().position(|class| *class == name) {
                Some(label) => files.labels.resize(files.paths.len(), label as i64),
                None if files.labels.len() == files.paths.len() => {}
                None => bail!(
                    "{} has the class `{name}`, which is not among the model's {} training classes",
                    root.display(),
                    classes.len()
                ),
            }
        }
        files.skipped.extend(list_files(root, 1)?.filter(|path| is_image(path)));
        files.finish(root)
    }

    fn add_directory(&mut self, directory: &Path) -> Result<()> {
        for path in list_files(directory, usize::MAX)? {
            if is_image(&path) { self.paths.push(path) } else { self.skipped.push(path) }
        }
        Ok(())
    }

    fn finish(mut self, root: &Path) -> Result<Self> {
        ensure!(!self.paths.is_empty(), "{} contains no {SUPPORTED_FORMATS} image", root.display());
        let mut hasher = Xxh3::new();
        for path in &self.paths {
            let metadata = path.metadata();
            let size = metadata.with_context(|| format!("cannot read {}", path.display()))?.len();
            ensure!(size > 0, "the image {} is an empty file", path.display());
            hasher.update(path.strip_prefix(root)?.as_os_str().as_encoded_bytes());
            hasher.update(&size.to_le_bytes());
        }
        self.fingerprint = hasher.digest();
        Ok(self)
    }

    /// Fails if a skipped file is an image in an unsupported format, or one without an extension.
    pub fn check_no_image_skipped(&self) -> Result<()> {
        let is_skipped_image = |path: &&PathBuf| match path.extension() {
            Some(extension) => {
                UNSUPPORTED_EXTENSIONS.iter().any(|e| extension.eq_ignore_ascii_case(e))
            }
            None => read_image(path).is_ok(),
        };
        let images: Vec<_> = self.skipped.iter().filter(is_skipped_image).collect();
        ensure!(
            images.is_empty(),
            "unsupported format or file extension in {} of the images, such as {}: convert them \
             to {SUPPORTED_FORMATS} with the matching extension",
            images.len(),
            images[0].display()
        );
        Ok(())
    }

    pub fn format_skipped_notice(&self) -> Option<String> {
        let (count, first) = (self.skipped.len(), self.skipped.first()?.display());
        Some(format!(
            "Skipped files that are not images or have no class: {count}, such as {first}."
        ))
    }

    pub fn format_paths(&self) -> Vec<String> {
        self.paths.iter().map(|path| path.display().to_string()).collect()
    }

    /// Hashes the contents of each image file, on all cores.
    pub fn hash_contents(&self) -> Result<Vec<u64>> {
        let thread_count = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            let threads: Vec<_> = (self.paths.chunks(self.paths.len().div_ceil(thread_count)))
                .map(|paths| {
                    scope.spawn(move || Vec::from_iter(paths.iter().map(|path| hash_file(path))))
                })
                .collect();
            let results = threads.into_iter().map(|thread| thread.join());
            results
                .flat_map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }
}

fn hash_file(path: &Path) -> Result<u64> {
    let hash = || -> io::Result<u64> {
        let (mut file, mut hasher, mut buffer) = (File::open(path)?, Xxh3::new(), [0; 1 << 16]);
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        Ok(hasher.digest())
    };
    hash().with_context(|| format!("cannot read the image {}", path.display()))
}
