//! Secret lookup, in this order: the owner's secrets, the shared secrets, the daemon's environment.

use super::transaction::ReadTx;
use crate::{
    model::{Error, Name, Result, Role, SecretOwner},
    store::{SecretCipher, meta, secrets},
};

pub enum SecretLocation {
    Stored(SecretOwner),
    Environment,
}

impl std::fmt::Display for SecretLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Stored(SecretOwner::Shared) => "shared",
            Self::Stored(_) => "the owner's own",
            Self::Environment => "in the daemon's environment",
        })
    }
}

/// Returns where secret `name` is defined for `owner`. The environment is searched only if `owner` is an admin, as the
/// owner of a source is.
pub fn find_location(tx: &ReadTx<'_>, owner: &Name, name: &Name) -> Result<Option<SecretLocation>> {
    for secret_owner in [SecretOwner::User(owner.clone()), SecretOwner::Shared] {
        if secrets::exists(tx, &secret_owner, name)? {
            return Ok(Some(SecretLocation::Stored(secret_owner)));
        }
    }
    let is_in_environment =
        tx.environment.variables.contains_key(name.as_str()) || meta::has_environment_name(tx, name)?;
    Ok((is_in_environment && tx.find_role(owner)? == Some(Role::Admin)).then_some(SecretLocation::Environment))
}

pub fn resolve_value(tx: &ReadTx<'_>, cipher: &SecretCipher, owner: &Name, name: &Name) -> Result<String> {
    let value = match find_location(tx, owner, name)? {
        Some(SecretLocation::Stored(secret_owner)) => {
            secrets::find(tx, cipher, &secret_owner, name)?.map(|(value, _)| value)
        }
        // An embedded daemon may lack the variable. The `Unavailable` error leaves the run to the real daemon.
        Some(SecretLocation::Environment) => {
            Some(tx.environment.variables.get(name.as_str()).cloned().ok_or_else(|| {
                Error::unavailable(format!("the secret {name} is only in the daemon's environment"))
                    .with_hint(format!("start the daemon, or store it with `flowtrig secret set {name}`"))
            })?)
        }
        None => None,
    };
    let Some(value) = value else {
        return Err(Error::refused(format!("{owner} has no secret {name}"))
            .with_hint(format!("`flowtrig secret set {name}` stores one")));
    };
    normalize_value(name, &value).map(Into::into)
}

/// Strips the trailing newline and the byte order mark that `echo` and editors add. Rejects an empty `value`.
pub fn normalize_value<'a>(name: &str, value: &'a str) -> Result<&'a str> {
    let value = value.trim_prefix('\u{feff}');
    let value = value.strip_suffix("\r\n").or(value.strip_suffix('\n')).unwrap_or(value);
    if value.is_empty() {
        return Err(Error::invalid(format!("the secret {name} is empty"))
            .with_hint(format!("`flowtrig secret set {name}` reads its value from stdin")));
    }
    Ok(value)
}
