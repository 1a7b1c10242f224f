//! The unlock keys by which a restored cluster opens the nodes that have replaced theirs since the backup.
//!
//! Such a key comes from X25519 between a node's key and the recovery key. So a node can work it out only while its
//! vault is open, and a restore only with the recovery key. A member has neither private key.

use aws_lc_rs::agreement::{self, UnparsedPublicKey, X25519};
use hearth_model::{CaPin, Invalid};

use crate::{ClusterUnlockKey, PrivateKey, PublicKey, RecoveryKey, RecoveryPublicKey, SecretKey};

/// What a restore key is for. The members of a restored cluster learn the keys of earlier epochs, and of no other.
#[derive(Clone, Copy)]
pub struct RestoreScope {
    /// As in a succession, so that a forged backup gets no key of this cluster's.
    pub origin: CaPin,
    /// The last that the node has been in.
    pub epoch: u64,
}

impl RestoreScope {
    pub fn key_for_node(
        self,
        node_key: &PrivateKey,
        recovery_key: &RecoveryPublicKey,
    ) -> Result<ClusterUnlockKey, Invalid> {
        self.agree(&node_key.x25519_secret(), &recovery_key.point())
    }

    pub fn key_for_owner(
        self,
        recovery_key: &RecoveryKey,
        node_key: &PublicKey,
    ) -> Result<ClusterUnlockKey, Invalid> {
        self.agree(&recovery_key.secret(), &node_key.x25519_point()?)
    }

    fn agree(self, secret: &SecretKey, point: &[u8; 32]) -> Result<ClusterUnlockKey, Invalid> {
        let weak = || Invalid::new("a key is not fit for X25519");
        let secret = agreement::PrivateKey::from_private_key(&X25519, secret.expose());
        let purpose = format!("hearth restore key {} {}", self.origin, self.epoch);
        let derive =
            |shared: &[u8]| Ok(ClusterUnlockKey(SecretKey::try_from(shared)?.derive(&purpose)));
        agreement::agree(
            &secret.map_err(|_| weak())?,
            UnparsedPublicKey::new(&X25519, point),
            weak(),
            derive,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_and_the_owner_get_one_key_for_each_cluster_and_epoch() {
        let (node, recovery) = (PrivateKey::generate(), RecoveryKey::generate());
        let scope =
            |origin, epoch| RestoreScope { origin: CaPin::from_digest([origin; 32]), epoch };
        let key = scope(1, 1).key_for_node(&node, &recovery.public()).unwrap();
        assert_eq!(scope(1, 1).key_for_owner(&recovery, &node.public()).unwrap(), key);
        for other in [scope(1, 2), scope(2, 1)] {
            assert_ne!(other.key_for_owner(&recovery, &node.public()).unwrap(), key);
        }
        assert_ne!(
            scope(1, 1).key_for_owner(&RecoveryKey::generate(), &node.public()).unwrap(),
            key
        );
    }
}
