// The official TypeScript client: node client.mjs MCP_URL [DOCUMENT_URL]
// Prints the authorization URL, reads the callback URL, then prints one tool result before a refresh and one after.
// With CALL set to JSON, it makes that call in place of whoami. With ERA=auto, it tries MCP 2026-07-28 first.
// With CALL=stdin, it prints the names of the tools instead, and then makes the call on each further line that it reads.
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";

const [url, clientMetadataUrl] = process.argv.slice(2);
const redirectUrl = "http://127.0.0.1:4711/callback";
const saved = {};
const authProvider = {
  redirectUrl,
  clientMetadataUrl,
  clientMetadata: { client_name: "TypeScript client", redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
  redirectToAuthorization: (authorizationUrl) => console.log(authorizationUrl.href),
};
const connection = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: process.env.ERA ?? "legacy" } });
const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const textOf = async (call) => (await client.callTool(JSON.parse(call))).content[0].text.replaceAll("\n", " ");

const first = connection();
try {
  await client.connect(first);
} catch (error) {
  if (!(error instanceof UnauthorizedError)) throw error;
  const { value } = await lines.next();
  await first.finishAuth(new URL(value).searchParams);
  await client.connect(connection());
}
if (process.env.CALL === "stdin") {
  console.log((await client.listTools()).tools.map((tool) => tool.name).join(" "));
  for await (const line of lines) console.log(await textOf(line));
  process.exit(0);
}
for (const _ of [1, 2]) {
  console.log(await textOf(process.env.CALL ?? '{"name": "whoami", "arguments": {}}'));
  saved.tokens = { ...saved.tokens, access_token: "spoiled" };
}
process.exit(0);
