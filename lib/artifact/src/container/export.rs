//! Writes an image as an OCI archive with one layer, for containerd to import.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use hearth_model::Refusal;
use hearth_model::artifact::Digest;
use serde_json::{Value, json};

use super::{CONFIG, Config, ROOT, invalid};
use crate::archive::{self, Limits, MAX_HEADER_BYTES};
use crate::{digest_of, digest_of_stream};

/// `source` is an artifact that [`pack`](super::pack) has made. `spool` is an empty file, which gets the layer meanwhile.
pub fn export(source: impl Read, name: &str, spool: File, to: impl Write) -> Result<(), Refusal> {
    let written =
        write_layer(source, &spool).and_then(|config| write_archive(name, &config, &spool, to));
    Ok(written.map_err(|error| invalid("cannot export the image", &error))?)
}

/// Likewise, for an image whose root is a directory, and that runs `command` as no privileged user.
pub fn export_directory(
    root: &Path,
    (architecture, command): (&str, &[&str]),
    name: &str,
    spool: File,
    to: impl Write,
) -> Result<(), Refusal> {
    let config = Config {
        architecture: architecture.into(),
        command: command.iter().map(ToString::to_string).collect(),
        entry_point_length: command.len(),
        user: "65535:65535".into(),
        ..Config::default()
    };
    archive::pack(root, BufWriter::new(&spool), Limits::default())?;
    Ok(write_archive(name, &config, &spool, to)
        .map_err(|error| invalid("cannot write the image", &error))?)
}

fn write_layer(source: impl Read, to: &File) -> io::Result<Config> {
    let (mut layer, mut config) = (tar::Builder::new(BufWriter::new(to)), None);
    let inside = |path: &Path| {
        path.strip_prefix(ROOT).map(|path| Path::new(".").join(path)).map_err(io::Error::other)
    };
    for entry in tar::Archive::new(BufReader::new(source)).entries()? {
        let entry = entry?;
        let (path, mut header) = (entry.path()?.into_owned(), entry.header().clone());
        match entry.link_name()? {
            _ if path == Path::new(CONFIG) => {
                config = Some(serde_json::from_reader(entry.take(16 * MAX_HEADER_BYTES))?)
            }
            Some(target) if header.entry_type().is_hard_link() => {
                layer.append_link(&mut header, inside(&path)?, inside(&target)?)?
            }
            Some(target) => layer.append_link(&mut header, inside(&path)?, target)?,
            None => layer.append_data(&mut header, inside(&path)?, entry)?,
        }
    }
    layer.into_inner()?.flush()?;
    config.ok_or_else(|| io::Error::other("it has no configuration"))
}

fn write_archive(name: &str, config: &Config, mut layer: &File, to: impl Write) -> io::Result<()> {
    let describe = |kind: &str, digest: Digest, size: u64| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": size});
    let path = |digest: Digest| format!("blobs/{digest}").replace(':', "/");
    let mut archive = tar::Builder::new(to);
    let mut add = |path: &str, size: u64, data: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(size);
        archive.append_data(&mut header, path, data)
    };
    layer.rewind()?;
    let (layer_digest, layer_size) = (digest_of_stream(layer)?, layer.metadata()?.len());
    layer.rewind()?;
    add(&path(layer_digest), layer_size, &mut layer)?;
    let mut add_blob = |kind: &str, json: Value| {
        let text = json.to_string();
        let (digest, size) = (digest_of(text.as_bytes()), text.len() as u64);
        add(&path(digest), size, &mut text.as_bytes()).map(|()| describe(kind, digest, size))
    };
    let (entry_point, arguments) =
        config.command.split_at(config.entry_point_length.min(config.command.len()));
    let config = json!({
        "architecture": config.architecture,
        "os": "linux",
        "config": {
            "Entrypoint": entry_point,
            "Cmd": arguments,
            "Env": config.environment,
            "User": config.user,
            "WorkingDir": config.working_dir,
            "StopSignal": config.stop_signal,
        },
        "rootfs": {"type": "layers", "diff_ids": [layer_digest]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob("config.v1+json", config)?,
        "layers": [describe("layer.v1.tar", layer_digest, layer_size)],
    });
    let mut manifest = add_blob("manifest.v1+json", manifest)?;
    manifest["annotations"] = json!({"io.containerd.image.name": name});
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    for (path, json) in
        [("oci-layout", json!({"imageLayoutVersion": "1.0.0"})), ("index.json", index)]
    {
        let text = json.to_string();
        add(path, text.len() as u64, &mut text.as_bytes())?;
    }
    archive.into_inner()?.flush()
}
