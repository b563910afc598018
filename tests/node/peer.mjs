// node-oidc-provider, set up to do the same work as authsrv in benchmarks/peer.py: node peer.mjs PORT CHAINS
import { generateKeyPairSync } from "node:crypto";
import Provider from "oidc-provider";

const [port, chains] = process.argv.slice(2).map(Number);
const resource = "https://notes.test/mcp";
const scope = "notes:read";
const key = generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey.export({ format: "jwk" });
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "bench",
      client_secret: "secret",
      grant_types: ["authorization_code", "refresh_token", "client_credentials"],
      redirect_uris: ["https://app.test/cb"],
      id_token_signed_response_alg: "ES256",
    },
  ],
  jwks: { keys: [{ ...key, alg: "ES256", use: "sig" }] },
  rotateRefreshToken: true,
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  ttl: { AccessToken: 900, ClientCredentials: 900, RefreshToken: 86400, Grant: 86400 },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: () => ({ scope, accessTokenFormat: "jwt", jwt: { sign: { alg: "ES256" } } }),
    },
  },
});

// Its store holds few entries, so refresh tokens are made on request, just before they are used.
provider.use(async (context, next) => {
  if (context.path !== "/seed") return next();
  const client = await provider.Client.find("bench");
  context.body = await Promise.all(
    Array.from({ length: chains }, async () => {
      const grant = new provider.Grant({ accountId: "alice", clientId: "bench" });
      grant.addResourceScope(resource, scope);
      const grantId = await grant.save();
      return new provider.RefreshToken({ accountId: "alice", client, grantId, scope, resource, gty: "authorization_code" }).save();
    }),
  );
});
provider.listen(port, "127.0.0.1");
