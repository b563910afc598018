// The tools. They learn who is calling from the SDK's authInfo, whichever way that was filled.
import { createMcpHandler, McpServer, type ServerContext } from "@modelcontextprotocol/server";
import * as z from "zod";

const notes = new Map<string, string[]>();

function say(text: string) {
  return { content: [{ type: "text" as const, text }] };
}

// Keep data under the subject, since a user name can be reused.
function notesOf(context: ServerContext): string[] {
  const subject = context.http?.authInfo?.extra?.subject;
  if (typeof subject !== "string") throw new Error("Sign in first.");
  if (!notes.has(subject)) notes.set(subject, []);
  return notes.get(subject)!;
}

export const handler = createMcpHandler(() => {
  const server = new McpServer({ name: "notes", version: "1.0.0" });
  const reads = { readOnlyHint: true };
  server.registerTool("whoami", { description: "Say who is signed in.", annotations: reads }, (context) =>
    say(String(context.http?.authInfo?.extra?.username ?? "nobody")),
  );
  server.registerTool("list_notes", { description: "List your notes.", annotations: reads }, (context) =>
    say(notesOf(context).join("\n")),
  );
  const inputSchema = z.object({ text: z.string() });
  server.registerTool("add_note", { description: "Add a note.", inputSchema }, ({ text }, context) => {
    notesOf(context).push(text);
    return say("Added.");
  });
  return server;
});
