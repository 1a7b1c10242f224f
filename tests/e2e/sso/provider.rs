//! A real identity provider on loopback: npm's oidc-provider, which `./dev` installs.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

/// Serves the provider. Each line of its input calls one of `actions`, and each line of its output is a result.
const SCRIPT: &str = r#"
import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { SignJWT } from 'jose';
import Provider from 'oidc-provider';

// Its advice for production would mix with the results.
console.info = console.warn = () => {};
const [scheme, ...files] = process.argv.slice(1);
const [key, cert] = files.map((file) => readFileSync(file));
const server = (await import(`node:${scheme}`)).createServer({ key, cert });
await once(server.listen(0, '127.0.0.1'), 'listening');
const { port } = server.address();
const issuer = `${scheme}://127.0.0.1:${port}`;
const people = {};
let provider, signer, fetches = 0;
server.on('request', (request, response) => {
  fetches += request.url === '/jwks';
  provider.callback()(request, response);
});

const actions = {
  issuer: () => issuer,
  fetches: () => fetches,
  set(sub, claims) { people[sub] = claims; },
  stop() { server.close(); server.closeAllConnections(); },
  async start() { await once(server.listen(port, '127.0.0.1'), 'listening'); },
  rotate(alg) {
    const { privateKey } = alg === 'RS256'
      ? generateKeyPairSync('rsa', { modulusLength: 2048 })
      : generateKeyPairSync('ec', { namedCurve: 'P-256' });
    signer = { privateKey, header: { alg, kid: randomUUID() } };
    provider = new Provider(issuer, {
      jwks: { keys: [{ ...privateKey.export({ format: 'jwk' }), ...signer.header }] },
      clients: [{
        client_id: 'hearth', token_endpoint_auth_method: 'none', id_token_signed_response_alg: alg,
        grant_types: ['urn:ietf:params:oauth:grant-type:device_code', 'refresh_token'], response_types: [],
      }],
      claims: { openid: ['sub'], email: ['email'], groups: ['groups'] },
      conformIdTokenClaims: false,
      features: { deviceFlow: { enabled: true } },
      findAccount: (_, sub) => people[sub] && { accountId: sub, claims: () => ({ sub, ...people[sub] }) },
    });
  },
  async confirm(userCode, accountId) {
    const code = await provider.DeviceCode.findByUserCode(userCode.replace('-', ''));
    const grant = new provider.Grant({ accountId, clientId: code.clientId });
    grant.addOIDCScope(code.params.scope);
    await Object.assign(code, { accountId, grantId: await grant.save(), scope: code.params.scope }).save();
  },
  sign: (claims) => new SignJWT(claims).setProtectedHeader(signer.header).sign(signer.privateKey),
};
actions.rotate('RS256');
for await (const line of createInterface(process.stdin)) {
  const [name, ...values] = JSON.parse(line);
  console.log(JSON.stringify(await actions[name](...values) ?? null));
}
process.exit();
"#;

pub struct Provider {
    pub issuer: String,
    process: Child,
    results: BufReader<ChildStdout>,
}

impl Provider {
    pub fn plain() -> Self {
        Self::start(|node| node.arg("http"))
    }

    /// Its CA is then the lab's `provider-ca.pem`.
    pub fn with_tls(lab: &Lab) -> Self {
        lab.sh("new='openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
            $new -subj /CN=ca -keyout provider-ca.key -out provider-ca.pem
            $new -subj /CN=provider -keyout provider.key -out provider.pem -CA provider-ca.pem -CAkey provider-ca.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1");
        Self::start(|node| {
            node.arg("https").arg(lab.path("provider.key")).arg(lab.path("provider.pem"))
        })
    }

    fn start(adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let mut node = Command::new("node");
        node.current_dir(variable("HEARTH_OIDC_PROVIDER")).args([
            "--no-warnings",
            "--input-type=module",
            "-e",
            SCRIPT,
        ]);
        let mut process =
            adjust(&mut node).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let results = BufReader::new(process.stdout.take().unwrap());
        let mut provider = Self { issuer: String::new(), process, results };
        provider.issuer = text(&provider.call(json!(["issuer"]))).into();
        provider
    }

    /// Takes an action's name and arguments.
    pub fn call(&mut self, action: Value) -> Value {
        writeln!(self.process.stdin.as_ref().unwrap(), "{action}").unwrap();
        let mut result = String::new();
        self.results.read_line(&mut result).unwrap();
        serde_json::from_str(&result).unwrap_or_else(|_| panic!("the provider ended at {action}"))
    }

    /// A job's ID token, signed with the provider's present key. `changes` replace claims.
    pub fn token(&mut self, changes: Value) -> String {
        let now = jiff::Timestamp::now().as_second();
        let mut claims = json!({"iss": self.issuer, "aud": "hearth", "sub": "job", "groups": ["ops"], "iat": now, "exp": now + 3600});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        text(&self.call(json!(["sign", claims]))).into()
    }

    /// Runs `ctl login --sso`, and confirms its code as this person.
    pub fn confirm(&mut self, mut login: Command, subject: &str) -> Value {
        let mut ctl = login.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = Vec::new();
        for line in BufReader::new(ctl.stderr.take().unwrap()).lines().map(Result::unwrap) {
            if let Some(code) = line.strip_prefix("Confirm the code:") {
                self.call(json!(["confirm", code.trim(), subject]));
            }
            notes.push(line);
        }
        let output = ctl.wait_with_output().unwrap();
        assert!(output.status.success(), "{notes:#?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
