//! Reading the whole store at one revision, a page at a time.

use etcd_client::{Client, GetOptions, KeyValue, Txn, TxnOp};
use hearth_model::Refusal;

use super::etcd::{MAX_MESSAGE_BYTES, revision_of};
use super::{Etcd, StoreKeys, in_background};

const SMALLEST_PAGE: i64 = 1000;
/// etcd counts all that is left for each page, so pages of one size would take quadratic time.
const MOST_PAGES: i64 = 32;

pub(crate) struct Scan<'a> {
    etcd: &'a Etcd,
    /// Once a page has been read, the one that all are read at.
    pub revision: i64,
    /// `None` after the last page.
    next_key: Option<Vec<u8>>,
    page_size: i64,
}

impl Etcd {
    /// With the revision 0, it reads at the latest. Any other must be one that this copy has reached.
    pub(crate) fn scan(&self, revision: i64) -> Scan<'_> {
        Scan { etcd: self, revision, next_key: Some(vec![0]), page_size: SMALLEST_PAGE }
    }

    /// Up to `limit` entries from a key on, as `(key, value, whether a lease holds it)`, and the revision that they are
    /// of. It is for an etcd that is not the store.
    #[doc(hidden)]
    pub async fn read_page(
        &self,
        revision: i64,
        from: &str,
        limit: i64,
    ) -> Result<(Vec<(String, Vec<u8>, bool)>, i64), Refusal> {
        let mut scan =
            Scan { etcd: self, revision, next_key: Some(from.max("\0").into()), page_size: limit };
        let entry = |entry: KeyValue| {
            (String::from_utf8_lossy(entry.key()).into(), entry.value().into(), entry.lease() != 0)
        };
        let page = scan.next_page().await?.into_iter().flatten().map(entry).collect();
        Ok((page, scan.revision))
    }

    /// Writes entries as they are, in one transaction.
    #[doc(hidden)]
    pub async fn put_all(&self, entries: &[(&str, &[u8])]) -> Result<(), Refusal> {
        let puts: Vec<_> =
            entries.iter().map(|(key, value)| TxnOp::put(*key, *value, None)).collect();
        let txn = Txn::new().and_then(puts);
        let send = |client: Client| {
            let txn = txn.clone();
            async move { client.kv_client().txn(txn).await }
        };
        self.through_elections(send).await.map(drop)
    }
}

impl Scan<'_> {
    /// Takes in every entry, away from the tasks that serve calls. The store's later keys are learnt on the way.
    pub async fn fold<T: Send + 'static>(
        &mut self,
        keys: &StoreKeys,
        mut all: T,
        add: fn(T, &KeyValue, &StoreKeys) -> T,
    ) -> Result<T, Refusal> {
        let mut keys = keys.clone();
        while let Some(page) = self.next_page().await? {
            page.iter().for_each(|entry| keys.learn(entry));
            let keys = keys.clone();
            let fold = move || Ok(page.iter().fold(all, |all, entry| add(all, entry, &keys)));
            all = in_background(fold).await?;
        }
        Ok(all)
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<KeyValue>>, Refusal> {
        let Some(from) = self.next_key.take() else { return Ok(None) };
        let mut options = GetOptions::new().with_from_key().with_limit(self.page_size);
        if self.revision != 0 {
            // What a revision holds never changes, so no leader is asked. A learner serves only such reads.
            options = options.with_revision(self.revision).with_serializable();
        }
        let read = |client: Client| {
            let (from, options) = (from.clone(), options.clone());
            async move {
                let mut kv = client.kv_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
                kv.get(from, Some(options)).await
            }
        };
        let mut reply = self.etcd.through_elections(read).await?;
        if self.revision == 0 {
            self.revision = revision_of(reply.header());
        }
        self.page_size = self.page_size.max(reply.count() / MOST_PAGES);
        let page = reply.take_kvs();
        self.next_key =
            page.last().filter(|_| reply.more()).map(|last| [last.key(), &[0]].concat());
        Ok(Some(page))
    }
}
