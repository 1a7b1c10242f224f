//! Backups in an S3 bucket, as `PATH/CLUSTER/EPOCH-REVISION-TIME.age`. A name sorts by the age of its records.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use hearth_model::remote::{RemoteConfig, S3Url};
use hearth_model::{ClusterId, one_line, short_list};
use http::{Method, Request};
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};

use crate::{Client, Error, Limits};

/// S3 itself allows clocks to differ by this much.
const SIGNATURE_LIFE: Duration = Duration::from_mins(15);
const SHORT: Limits = Limits { deadline: Duration::from_secs(30), reply_bytes: 4 << 20 };
const UPLOAD: Limits = Limits { deadline: Duration::from_mins(15), ..SHORT };
const DOWNLOAD: Limits =
    Limits { deadline: Duration::from_hours(1), reply_bytes: u32::MAX as usize };
/// Of a thousand names each.
const MAX_PAGES: usize = 200;

/// The last backup for which no controller gave Kubernetes' data.
pub const WITHOUT_KUBERNETES: &str = "without-kubernetes.age";

pub struct Bucket {
    client: Client,
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    path: String,
}

impl Bucket {
    /// What the settings leave out comes from the usual `AWS_` variables.
    pub fn new(config: &RemoteConfig) -> Result<Self, Error> {
        let url: S3Url = config.backup_url.parse()?;
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let region = url.region.or_else(|| variable("AWS_REGION")).unwrap_or("us-east-1".into());
        let own = url.endpoint.or_else(|| variable("AWS_ENDPOINT_URL"));
        // Amazon's certificate covers one label in front of its name.
        let is_named = own.is_none() && !url.bucket.contains('.');
        let style = if is_named { UrlStyle::VirtualHost } else { UrlStyle::Path };
        let endpoint = own.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let endpoint = format!("{}/", endpoint.trim_end_matches('/')).parse()?;
        let credentials = match config.backup_access_key.as_str() {
            "" => Credentials::from_env().ok_or(
                "there are no keys; a cluster has the settings backup_access_key and backup_secret_key, and a \
                 program takes AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            )?,
            key => Credentials::new(key, &config.backup_secret_key),
        };
        let ca = match variable("AWS_CA_BUNDLE").filter(|_| config.backup_ca.is_empty()) {
            Some(file) => {
                let bundle = hearth_files::read(file.as_ref())?;
                let bundle =
                    bundle.ok_or_else(|| format!("cannot read {file}: there is no such file"))?;
                String::from_utf8_lossy(&bundle).into()
            }
            None => config.backup_ca.clone(),
        };
        let client = Client::new("backup_ca, or AWS_CA_BUNDLE", &ca)?;
        let bucket = rusty_s3::Bucket::new(endpoint, style, url.bucket, region)?;
        Ok(Self { client, bucket, credentials, path: url.path })
    }

    pub async fn put(&self, cluster: ClusterId, name: &str, file: Vec<u8>) -> Result<(), Error> {
        let key = format!("{}{cluster}/{name}", self.prefix());
        let put = self.bucket.put_object(Some(&self.credentials), &key).sign(SIGNATURE_LIFE);
        self.send(Method::PUT, put.as_str(), file, UPLOAD).await.map(drop)
    }

    /// Deletes the oldest backups before `latest`, so that `count` stay with it. It leaves later ones and other epochs
    /// alone: a cluster that was restored for practice must not push the real one's backups out.
    pub async fn prune(&self, cluster: ClusterId, latest: &str, count: usize) -> Result<(), Error> {
        let dir = format!("{}{cluster}/", self.prefix());
        let keys = self.list(&dir).await?;
        let names: Vec<_> = keys
            .keys()
            .filter_map(|key| key.strip_prefix(&dir))
            .filter(|name| is_backup(name))
            .collect();
        let earlier =
            names.iter().filter(|name| **name < latest && position(name).0 == position(latest).0);
        for old in earlier.rev().skip(count.saturating_sub(1)) {
            let key = format!("{dir}{old}");
            let url = self.bucket.delete_object(Some(&self.credentials), &key).sign(SIGNATURE_LIFE);
            self.send(Method::DELETE, url.as_str(), Vec::new(), SHORT).await?;
        }
        match names.last().filter(|last| position(last) > position(latest)) {
            Some(last) => Err(format!("{last} is from another restore of this cluster, and would be taken for the latest; move such files away").into()),
            None => Ok(()),
        }
    }

    /// The backup that the URL names, or else the latest below it. Also returns words that say which it is.
    pub async fn fetch(&self) -> Result<(String, Vec<u8>), Error> {
        let (key, more) = if self.path.ends_with(".age") {
            (self.path.clone(), "")
        } else {
            self.latest().await?
        };
        let get = self.bucket.get_object(Some(&self.credentials), &key).sign(SIGNATURE_LIFE);
        let file = self.send(Method::GET, get.as_str(), Vec::new(), DOWNLOAD).await?;
        Ok((one_line(&format!("s3://{}/{key}{more}", self.bucket.name())), file))
    }

    async fn latest(&self) -> Result<(String, &'static str), Error> {
        let keys = self.list(&self.prefix()).await?;
        let backups = keys.keys().map(|key| (key, key.rsplit_once('/').unwrap_or(("", key))));
        let backups: Vec<_> = backups.filter(|(_, (_, name))| is_backup(name)).collect();
        let dirs: BTreeSet<_> = backups.iter().map(|(_, (dir, _))| one_line(dir)).collect();
        if dirs.len() > 1 {
            let dirs = short_list(dirs.iter(), 5);
            return Err(format!(
                "it has backups of several clusters; name one of the paths {dirs}"
            )
            .into());
        }
        let (key, (dir, _)) = *backups.last().ok_or("it has no backup")?;
        let is_outdone = keys.get(&format!("{dir}/{WITHOUT_KUBERNETES}")) > keys.get(key);
        Ok((
            key.clone(),
            if is_outdone {
                " (without-kubernetes.age beside it is newer, but lacks Kubernetes' data)"
            } else {
                ""
            },
        ))
    }

    fn prefix(&self) -> String {
        if self.path.is_empty() { String::new() } else { format!("{}/", self.path) }
    }

    /// Each key, with when it was written.
    async fn list(&self, prefix: &str) -> Result<BTreeMap<String, Option<String>>, Error> {
        let (mut keys, mut token) = (BTreeMap::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let mut action = self.bucket.list_objects_v2(Some(&self.credentials));
            action.with_prefix(prefix);
            token.take().into_iter().for_each(|token| action.with_continuation_token(token));
            let url = action.sign(SIGNATURE_LIFE);
            let page = self.send(Method::GET, url.as_str(), Vec::new(), SHORT).await?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&page))
                .map_err(|_| "its answer is not a list of S3's")?;
            keys.extend(page.contents.into_iter().map(|object| (object.key, object.last_modified)));
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(keys);
            }
        }
        Err(format!("it has over {MAX_PAGES},000 objects below that path").into())
    }

    /// An error has neither the URL nor the server's whole answer, since both have the signature.
    async fn send(
        &self,
        method: Method,
        url: &str,
        body: Vec<u8>,
        limits: Limits,
    ) -> Result<Vec<u8>, Error> {
        let request = Request::builder().method(method).uri(url).body(body)?;
        let (head, body) = self.client.send(request, limits).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let code = error_code(&String::from_utf8_lossy(&body));
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        Err(format!("the server answers {}{code}", head.status).into())
    }
}

/// For an argument that is a file or a URL. `None` if it is not a URL of S3.
pub async fn fetch_if_url(argument: &Path) -> Result<Option<(String, Vec<u8>)>, Error> {
    let Some(url) = argument.to_str().filter(|text| text.starts_with("s3://")) else {
        return Ok(None);
    };
    url.parse::<S3Url>()?;
    let mut config = RemoteConfig::default();
    config.backup_url = url.into();
    let fetched = async { Bucket::new(&config)?.fetch().await }.await;
    fetched.map(Some).map_err(|cause| format!("cannot read {url}: {cause}").into())
}

fn error_code(answer: &str) -> Option<String> {
    Some(one_line(answer.split_once("<Code>")?.1.split_once('<')?.0))
}

/// A backup's epoch and revision, as text that sorts.
fn position(name: &str) -> (Option<&str>, Option<&str>) {
    let mut parts = name.split('-');
    (parts.next(), parts.next())
}

fn is_backup(name: &str) -> bool {
    let shape: String = name.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    shape == "0000-000000000000-00000000T000000Z.age"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_names_and_errors() {
        let samples =
            ["0001-000000000042-20300131T120000Z.age", "<Error><Code>NoSuchKey</Code></Error>"];
        hearth_fuzz::fuzz(&samples, |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let code = error_code(&text);
            assert!(!code.iter().any(|code| code.contains(char::is_control)), "{code:?}");
            if is_backup(&text) {
                assert_eq!(position(&text), (text.get(..4), text.get(5..17)));
                assert!(!text.contains('/'));
            }
            is_backup(&text) || code.is_some()
        });
    }
}
