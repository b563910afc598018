// node-oidc-provider as a company's identity provider, or as a service that tools call: node provider.mjs PORT REDIRECT_URI
// Any password signs in. A login such as "bob+Engineering" is the user bob in that group.
import Provider from "oidc-provider";

const [port, redirect] = process.argv.slice(2);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "authsrv-client",
      client_secret: "upstream-s3cret",
      redirect_uris: [redirect],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: { email: ["email", "email_verified"], profile: ["preferred_username", "groups"] },
  features: {
    revocation: { enabled: true },
    introspection: { enabled: true },
    resourceIndicators: { getResourceServerInfo: (_, resource) => ({ scope: "read write", audience: resource }) },
  },
  issueRefreshToken: () => true,
  rotateRefreshToken: true,
  findAccount(_, accountId) {
    const [name, ...groups] = accountId.split("+");
    const claims = { sub: accountId, preferred_username: name, email: `${name}@corp.test`, email_verified: true, groups };
    return { accountId, claims: () => claims };
  },
});
provider.listen(Number(port), "127.0.0.1");
