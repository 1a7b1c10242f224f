//! Turns the path that a user names into an artifact's bytes, and finds their kind by their contents.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hearth_artifact::Manifest;
use hearth_artifact::archive::{self, Limits};
use hearth_artifact::container::{self, Choice, Layout};
use hearth_model::ArtifactContents;
use hearth_model::artifact::{ArtifactKind, SystemHashes};
use hearth_model::kubernetes::{BUNDLE_INFO, BundleInfo};
use hearth_terminal::Failure;
use indicatif::ProgressBar;

use super::registry;

pub struct Input {
    pub file: File,
    pub manifest: Manifest,
    pub contents: ArtifactContents,
    pub system: Option<SystemHashes>,
    /// Of a single file.
    pub file_name: Option<String>,
    pub bundle: Option<BundleInfo>,
}

impl Input {
    pub fn read(path: &Path, choice: &Choice, bar: &ProgressBar) -> Result<Self, Failure> {
        Self::prepare(path, choice, bar).map_err(|failure| failure.about(path.display()))
    }

    fn prepare(path: &Path, choice: &Choice, bar: &ProgressBar) -> Result<Self, Failure> {
        let info = if path.is_dir() { hearth_files::read(&path.join(BUNDLE_INFO))? } else { None };
        let bundle = info.map(|json| serde_json::from_slice::<BundleInfo>(&json)).transpose();
        let bundle = bundle
            .map_err(|error| Failure::invalid(format!("{BUNDLE_INFO} is damaged: {error}")))?;
        bundle.iter().try_for_each(BundleInfo::check_format)?;
        let (file, kind, system) = open(path, choice)?;
        let size = file.metadata().map_err(Failure::failed)?.len();
        ArtifactContents::check_size(size)?;
        bar.set_length(size);
        if kind == ArtifactKind::Archive {
            bar.set_message("Checking");
            archive::check(bar.wrap_read(from_start(&file)?), Limits::default())?;
        }
        bar.set_message("Reading");
        let (manifest, contents) =
            Manifest::build(from_start(&file)?, kind, |done| bar.set_position(done))
                .map_err(Failure::failed)?;
        let is_single = matches!(kind, ArtifactKind::File | ArtifactKind::Program);
        let file_name = path.file_name().filter(|_| is_single).and_then(|name| name.to_str());
        Ok(Self {
            file,
            manifest,
            contents,
            system,
            file_name: file_name.map(String::from),
            bundle,
        })
    }
}

fn open(
    path: &Path,
    choice: &Choice,
) -> Result<(File, ArtifactKind, Option<SystemHashes>), Failure> {
    if let Some(reference) = path.to_str().and_then(|text| text.strip_prefix(registry::PREFIX)) {
        let dir = tempfile::tempdir().map_err(no_temporary_file)?;
        registry::pull(reference, choice.architecture.as_deref(), dir.path())?;
        return open(dir.path(), choice);
    }
    let found = path.metadata().map_err(Failure::invalid)?;
    if (found.is_dir() || found.is_file())
        && let Some(layout) = Layout::open(path, tempfile::tempfile)?
    {
        let file = temporary_file()?;
        container::pack(
            &layout,
            choice,
            temporary_file()?,
            BufWriter::new(&file),
            Limits::default(),
        )?;
        return Ok((file, ArtifactKind::Container, None));
    }
    if choice.tag.is_some() || choice.architecture.is_some() {
        return Err(Failure::invalid(
            "it is no OCI image, so it takes neither --tag nor --architecture",
        ));
    }
    if found.is_dir() {
        let file = temporary_file()?;
        archive::pack(path, BufWriter::new(&file), Limits::default())?;
        return Ok((file, ArtifactKind::Archive, None));
    }
    if !found.is_file() {
        return Err(Failure::invalid("it is not a file or a directory; save it as a file first"));
    }
    let file = File::open(path).map_err(Failure::invalid)?;
    let system =
        hearth_image::read_system(path).map_err(|error| Failure::invalid(format!("{error:#}")))?;
    if let Some((bytes, hashes)) = system {
        let mut file = temporary_file()?;
        file.write_all(&bytes).map_err(no_temporary_file)?;
        return Ok((file, ArtifactKind::Image, Some(hashes)));
    }
    let mut start = [0; 4];
    file.read_at(&mut start, 0).map_err(Failure::invalid)?;
    let kind = if archive::is_archive(&file) {
        ArtifactKind::Archive
    } else if start == *b"\x7fELF" || start.starts_with(b"#!") {
        ArtifactKind::Program
    } else {
        ArtifactKind::File
    };
    Ok((file, kind, None))
}

fn from_start(mut file: &File) -> Result<&File, Failure> {
    file.rewind().map(|()| file).map_err(Failure::failed)
}

fn temporary_file() -> Result<File, Failure> {
    tempfile::tempfile().map_err(no_temporary_file)
}

fn no_temporary_file(error: io::Error) -> Failure {
    Failure::failed(format!(
        "cannot write a temporary file: {error}; set TMPDIR to a directory with room"
    ))
}
