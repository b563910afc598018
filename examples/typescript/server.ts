// For `authsrv share` or `authsrv proxy`, which check the token and say in headers who is calling.
import { createServer, type IncomingMessage } from "node:http";
import { localhostHostValidation, toNodeHandler } from "@modelcontextprotocol/node";
import type { AuthInfo } from "@modelcontextprotocol/server";
import { handler } from "./notes.ts";

function authInfoOf(request: IncomingMessage): AuthInfo | undefined {
  const header = (name: string) => String(request.headers[`x-authsrv-${name}`] ?? "");
  if (!header("subject")) return undefined; // A call of a public tool, with no sign-in.
  return {
    token: "", // The proxy keeps it.
    clientId: header("client-id"),
    scopes: header("scopes").split(" ").filter(Boolean),
    extra: {
      subject: decodeURIComponent(header("subject")),
      username: decodeURIComponent(header("username")),
      groups: header("groups").split(",").filter(Boolean),
    },
  };
}

// Whoever reaches this port can claim to be anyone. So it is on loopback, and refuses web pages that rebind a name to it.
const hasLocalHost = localhostHostValidation();
const serveMcp = toNodeHandler(handler);
createServer((request, response) => {
  if (hasLocalHost(request, response)) serveMcp(Object.assign(request, { auth: authInfoOf(request) }), response);
}).listen(Number(process.env.PORT ?? 3000), "127.0.0.1");
