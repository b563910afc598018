// The published server-everything, on loopback only: its own command listens on every address.
//   node everything.mjs PORT json|streams
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { createServer as createEverything } from "@modelcontextprotocol/server-everything/dist/server/index.js";

const [port, replies] = process.argv.slice(2);
const sessions = new Map();

async function newSession() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    enableJsonResponse: replies === "json",
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  await createEverything().server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
  await transport.handleRequest(request, response);
}).listen(port, "127.0.0.1");
