//! The little of JWT that logins need: signing with PS256, and checking RS256.

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_2048_8192_SHA256, RSA_PSS_SHA256, RsaKeyPair, RsaPublicKeyComponents},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use rustls_pki_types::{PrivatePkcs8KeyDer, pem::PemObject};
use serde_json::{Value, json};

pub fn sign_ps256(key_id: &str, pem: &str, claims: &Value) -> Result<String> {
    let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| anyhow!("it holds no PEM private key"))?;
    let key = RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).map_err(|_| anyhow!("its key is not an RSA key"))?;
    let header = json!({"typ": "JWT", "alg": "PS256", "kid": key_id});
    let signed = format!("{}.{}", BASE64.encode(header.to_string()), BASE64.encode(claims.to_string()));
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PSS_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
        .map_err(|_| anyhow!("its key cannot sign"))?;
    Ok(format!("{signed}.{}", BASE64.encode(signature)))
}

/// The claims of a token that one of the keys in the set has signed.
pub fn verify_rs256(token: &str, key_set: &Value) -> Result<Value> {
    let (signed, signature) = token.rsplit_once('.').context("it is no JWT")?;
    ensure!(part(token, 0)["alg"] == "RS256", "it is not signed with RS256");
    let has_signed = |key: &Value| {
        let number = |name: &str| BASE64.decode(key[name].as_str()?).ok();
        let key = RsaPublicKeyComponents { n: number("n")?, e: number("e")? };
        key.verify(&RSA_PKCS1_2048_8192_SHA256, signed.as_bytes(), &BASE64.decode(signature).ok()?).ok()
    };
    key_set["keys"].as_array().into_iter().flatten().find_map(has_signed).context("its signature is wrong")?;
    Ok(unverified_claims(token))
}

/// Null unless the token is a JWT.
pub fn unverified_claims(token: &str) -> Value {
    part(token, 1)
}

fn part(token: &str, index: usize) -> Value {
    let bytes = token.split('.').nth(index).and_then(|part| BASE64.decode(part).ok());
    bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}
