// An MCP server with no auth code of its own, for `authsrv proxy --config proxy.toml`.
//   npm install @modelcontextprotocol/server && node server.mjs
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";

const handler = createMcpHandler(() => {
  const server = new McpServer({ name: "notes", version: "1.0.0" });
  server.registerTool("whoami", { description: "Say who is signed in." }, (context) => {
    const name = decodeURIComponent(context.http.req.headers.get("x-authsrv-username"));
    return { content: [{ type: "text", text: name }] };
  });
  return server;
});

// On loopback only: whoever reaches this port directly could claim to be anyone.
createServer(async (incoming, outgoing) => {
  const { method, headers } = incoming;
  const body = method === "POST" ? Readable.toWeb(incoming) : undefined;
  const response = await handler.fetch(new Request(`http://localhost${incoming.url}`, { method, headers, body, duplex: "half" }));
  outgoing.writeHead(response.status, Object.fromEntries(response.headers));
  for await (const chunk of response.body ?? []) outgoing.write(chunk);
  outgoing.end();
}).listen(process.env.PORT ?? 3000, "127.0.0.1");
