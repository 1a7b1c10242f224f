//! Finding one image, and its layers, in an OCI layout: a directory, or a tar archive of one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use hearth_model::artifact::Digest;
use hearth_model::{ArtifactContents, Invalid, Refusal, printable, short_list};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Config, VERSION, invalid};
use crate::archive::decompress;
use crate::{digest_of_stream, failed};

const MARK: &str = "oci-layout";
const TOP_NAMES: [&str; 5] = [MARK, "blobs", "index.json", "manifest.json", "repositories"];
const TAG: &str = "org.opencontainers.image.ref.name";
const MAX_JSON_BYTES: u64 = 4 << 20;
/// Of indexes and images together, and of an archive's files.
const MAX_MANIFESTS: usize = 1000;
const MAX_FILES: usize = 100_000;
const MAX_LAYERS: usize = 256;

pub struct Layout(Files);

enum Files {
    Directory(PathBuf),
    /// With each file's offset and size.
    Archive(File, BTreeMap<PathBuf, (u64, u64)>),
}

/// Which image to take, if a layout has several.
#[derive(Default)]
pub struct Choice {
    pub tag: Option<String>,
    /// With none: the only one, or else `amd64`.
    pub architecture: Option<String>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Descriptor {
    pub digest: String,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
}

/// An index, or an image's manifest.
#[derive(Deserialize)]
struct Manifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct ImageConfig {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    stop_signal: Option<String>,
}

impl Layout {
    /// `None` if the path is no layout. `spool` makes an empty file, which a compressed archive needs.
    pub fn open(
        path: &Path,
        spool: impl FnOnce() -> io::Result<File>,
    ) -> Result<Option<Self>, Refusal> {
        if path.is_dir() {
            return Ok(path.join(MARK).is_file().then(|| Self(Files::Directory(path.into()))));
        }
        if !File::open(path).and_then(starts_as_layout).unwrap_or(false) {
            return Ok(None);
        }
        let list = || {
            let mut plain = spool()?;
            io::copy(
                &mut decompress(File::open(path)?)?.take(ArtifactContents::MAX_SIZE),
                &mut plain,
            )?;
            plain.rewind()?;
            let mut files = BTreeMap::new();
            for entry in tar::Archive::new(&plain).entries_with_seek()?.take(MAX_FILES) {
                let entry = entry?;
                files.insert(plain_path(&entry.path()?), (entry.raw_file_position(), entry.size()));
            }
            Ok(files.contains_key(Path::new(MARK)).then_some(Self(Files::Archive(plain, files))))
        };
        list().map_err(failed("read", path))
    }

    /// The configuration, and the layers from the lowest.
    pub(super) fn image(&self, choice: &Choice) -> Result<(Config, Vec<Descriptor>), Invalid> {
        let index = self
            .file(Path::new("index.json"))
            .map_err(|error| invalid("cannot read index.json", &error))?;
        let mut waiting = parse::<Manifest>(index, "index.json")?.manifests.unwrap_or_default();
        let tag_of = |one: &Descriptor| one.annotations.as_ref()?.get(TAG).cloned();
        let tags: BTreeSet<_> = waiting.iter().filter_map(tag_of).collect();
        let no_choice = |problem: &str, flag: &str, all: &BTreeSet<String>| {
            Invalid::new(printable(&format!(
                "{problem}; give {flag} with one of: {}",
                short_list(all.iter(), 10)
            )))
        };
        waiting.retain(|one| choice.tag.is_none() || tag_of(one) == choice.tag);
        if waiting.is_empty() && choice.tag.is_some() {
            return Err(no_choice("no image has that tag", "--tag", &tags));
        }
        // An index may name images whose blobs were left out, so each is read only if it must be.
        let (mut images, mut seen) = (Vec::new(), BTreeSet::new());
        while let Some(one) = waiting.pop().filter(|_| seen.len() < MAX_MANIFESTS) {
            if !seen.insert(one.digest.clone()) {
                continue;
            }
            match one.platform.clone() {
                Some(platform) => images.push((platform, one)),
                None => match self.json::<Manifest>(&one)? {
                    Manifest { config: Some(config), .. } => {
                        images.push((self.json::<ImageConfig>(&config)?.platform, one))
                    }
                    Manifest { manifests, .. } => waiting.extend(manifests.unwrap_or_default()),
                },
            }
        }
        images.retain(|(platform, _)| platform.os == "linux");
        let architectures: BTreeSet<_> =
            images.iter().map(|(platform, _)| platform.architecture.clone()).collect();
        let only = architectures.first().filter(|_| architectures.len() == 1);
        let wanted = choice.architecture.as_ref().or(only).map_or("amd64", String::as_str);
        images.retain(|(platform, _)| platform.architecture == wanted);
        // They were found from the last to the first, and the first variant of an architecture asks for the least.
        let chosen = match images.as_slice() {
            [] if architectures.is_empty() => {
                return Err(Invalid::new("it has no image for Linux"));
            }
            [] => {
                return Err(no_choice(
                    &format!("it has no image for {wanted}"),
                    "--architecture",
                    &architectures,
                ));
            }
            [_, _, ..] if tags.len() > 1 && choice.tag.is_none() => {
                return Err(no_choice("it has several images", "--tag", &tags));
            }
            [.., (_, first)] => first,
        };
        let Manifest { config, layers, .. } = self.json(chosen)?;
        let config =
            config.ok_or_else(|| Invalid::new("the image's manifest has no configuration"))?;
        let (process, layers) = (
            self.json::<ImageConfig>(&config)?.config.unwrap_or_default(),
            layers.unwrap_or_default(),
        );
        if layers.len() > MAX_LAYERS {
            return Err(Invalid::new(format!("an image has at most {MAX_LAYERS} layers")));
        }
        let config = Config {
            version: VERSION,
            architecture: wanted.into(),
            entry_point_length: process.entrypoint.as_ref().map_or(0, Vec::len),
            command: process.entrypoint.into_iter().chain(process.cmd).flatten().collect(),
            environment: process.env.unwrap_or_default(),
            user: process.user.unwrap_or_default(),
            working_dir: process.working_dir.unwrap_or_default(),
            stop_signal: process.stop_signal.unwrap_or_default(),
            ..Default::default()
        };
        Ok((config, layers))
    }

    /// Its bytes, once they have matched the digest.
    pub(super) fn blob(&self, of: &Descriptor) -> Result<io::Take<File>, Invalid> {
        let digest: Digest = of.digest.parse()?;
        let path = Path::new("blobs").join(digest.to_string().replace(':', "/"));
        let open = || match digest_of_stream(self.file(&path)?)? == digest {
            true => self.file(&path),
            false => Err(io::Error::other("it does not match its digest; save the image again")),
        };
        open().map_err(|error| invalid(format_args!("cannot read the blob {digest}"), &error))
    }

    fn json<T: DeserializeOwned>(&self, of: &Descriptor) -> Result<T, Invalid> {
        parse(self.blob(of)?, &of.digest)
    }

    /// An archive's files share one position, so only the last that was opened can be read.
    fn file(&self, path: &Path) -> io::Result<io::Take<File>> {
        match &self.0 {
            Files::Directory(dir) if dir.join(path).is_file() => {
                Ok(File::open(dir.join(path))?.take(u64::MAX))
            }
            Files::Archive(archive, files) if let Some((offset, size)) = files.get(path) => {
                let mut file = archive.try_clone()?;
                file.seek(SeekFrom::Start(*offset))?;
                Ok(file.take(*size))
            }
            _ => Err(io::Error::other("it is missing")),
        }
    }
}

/// Looks only at the first names, so that another archive is not read twice.
fn starts_as_layout(file: File) -> io::Result<bool> {
    let mut archive = tar::Archive::new(decompress(file)?.take(1 << 20));
    for entry in archive.entries()?.take(2) {
        if let Some(top) = plain_path(&entry?.path()?).iter().next() {
            return Ok(TOP_NAMES.iter().any(|name| top == *name));
        }
    }
    Ok(false)
}

fn plain_path(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

fn parse<T: DeserializeOwned>(json: impl Read, name: &str) -> Result<T, Invalid> {
    serde_json::from_reader(io::BufReader::new(json.take(MAX_JSON_BYTES)))
        .map_err(|error| invalid(format_args!("{name} is not valid"), &error))
}
