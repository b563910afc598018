// An official TypeScript client that signs in only when a call asks it to: node late_client.mjs MCP_URL 1|legacy|auto
// Prints the result of `search`, then the authorization URL, reads the callback URL, and prints that of `checkout`.
import { createInterface } from "node:readline";

const [url, kind] = process.argv.slice(2);
const modules = kind === "1" ? ["index", "streamableHttp", "auth"].map((name) => `sdk/client/${name}.js`) : ["client"];
const sdk = Object.assign({}, ...(await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))));
const redirectUrl = "http://127.0.0.1:4711/callback";
const saved = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript client", redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
  redirectToAuthorization: (authorizationUrl) => console.log(authorizationUrl.href),
};
const transport = new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
const client = new sdk.Client({ name: "test", version: "1" }, kind === "1" ? {} : { versionNegotiation: { mode: kind } });
const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const print = async (name, given) => console.log((await client.callTool({ name, arguments: given })).content[0].text);

await client.connect(transport);
await client.listTools();
await print("search", { words: "cup" });
try {
  await print("checkout", { item: "cup" });
} catch (error) {
  if (!(error instanceof sdk.UnauthorizedError)) throw error;
  const answer = new URL((await lines.next()).value).searchParams;
  await transport.finishAuth(kind === "1" ? answer.get("code") : answer);
  await print("checkout", { item: "cup" });
}
process.exit(0);
