// With no proxy in front: it asks authsrv about the token of every request (RFC 7662).
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import * as mcp from "@modelcontextprotocol/server";
import { handler } from "./notes.ts";

const issuer = process.env.ISSUER ?? "http://localhost:9000";
const resource = new URL(process.env.RESOURCE ?? "http://localhost:3000/mcp");
const scopes = ["notes:read"];

async function verifyAccessToken(token: string): Promise<mcp.AuthInfo> {
  const reply = await fetch(`${issuer}/introspect`, {
    method: "POST",
    headers: { authorization: `Bearer ${process.env.AUTHSRV_RESOURCE_SECRET}` },
    body: new URLSearchParams({ token }),
    signal: AbortSignal.timeout(5000),
  });
  if (!reply.ok) throw new Error(`authsrv answered ${reply.status}`); // Not a 401: the token may be good.
  const claims = await reply.json();
  // This server checks no DPoP proof, and cannot hold a token to the tools that read.
  if (!claims.active || claims.aud !== resource.href || claims.cnf || claims.read_only) {
    throw new mcp.OAuthError(mcp.OAuthErrorCode.InvalidToken, "The token is not good for this server.");
  }
  return {
    token,
    clientId: claims.client_id,
    scopes: claims.scope?.split(" ") ?? [],
    expiresAt: claims.exp,
    resource,
    extra: { subject: claims.sub, username: claims.username, groups: claims.groups ?? [] },
  };
}

const oauthMetadata = await (await fetch(`${issuer}/.well-known/openid-configuration`)).json();
const metadata = { oauthMetadata, resourceServerUrl: resource, scopesSupported: scopes };
const authenticate = mcp.requireBearerAuth({
  verifier: { verifyAccessToken },
  requiredScopes: scopes,
  resourceMetadataUrl: mcp.getOAuthProtectedResourceMetadataUrl(resource),
});

async function serve(request: Request): Promise<Response> {
  const authInfo = mcp.oauthMetadataResponse(request, metadata) ?? (await authenticate(request));
  return authInfo instanceof Response ? authInfo : handler.fetch(request, { authInfo });
}

createServer(toNodeHandler({ fetch: serve })).listen(Number(process.env.PORT ?? 3000), "127.0.0.1");
