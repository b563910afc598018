"""The server that MCP's conformance suite expects, in both eras. Run it for stdio, or serve its `app` over HTTP."""

import asyncio
import hmac
import json
import os
import secrets
import warnings

from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, PromptsListChanged, ToolsListChanged

warnings.simplefilter("ignore")  # The SDK deprecates logging and sampling, which the suite tests.

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
WAV = "UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA="
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
STATE_KEY = secrets.token_bytes(32)

bus = InMemorySubscriptionBus()
tools = {}


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded."}}


def content(*blocks, **members):
    return types.CallToolResult.model_validate({"content": blocks, **members})


def form(**properties):
    return {"type": "object", "properties": properties}


def tool(function):
    tools[f"test_{function.__name__}"] = function
    return function


FIXED_RESULTS = {
    "test_simple_text": content(text("Plain text.")),
    "test_image_content": content(IMAGE),
    "test_audio_content": content({"type": "audio", "data": WAV, "mimeType": "audio/wav"}),
    "test_embedded_resource": content(embedded("test://embedded-resource")),
    "test_multiple_content_types": content(text("Three kinds:"), IMAGE, embedded("test://mixed-content-resource")),
    "test_error_handling": content(text("This always fails."), isError=True),
}


# Tools that send something before their result


@tool
async def tool_with_logging(context, params):
    for step in ("started", "at work", "done"):
        await context.session.send_log_message("info", step, related_request_id=context.request_id)
        await asyncio.sleep(0.05)
    return content(text("Logged."))


tools["test_logging_tool"] = tool_with_logging


@tool
async def tool_with_progress(context, params):
    for done in (0, 50, 100):
        await context.session.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return content(text("Done."))


@tool
async def sampling(context, params):
    question = types.SamplingMessage.model_validate({"role": "user", "content": text(params.arguments["prompt"])})
    answer = await context.session.create_message([question], max_tokens=100, related_request_id=context.request_id)
    return content(text(f"LLM response: {answer.content.text}"))


async def elicit(context, message, schema):
    answer = await context.session.elicit_form(message, schema, related_request_id=context.request_id)
    return content(text(f"Elicitation completed: action={answer.action}, content={answer.content}"))


@tool
async def elicitation(context, params):
    schema = form(username={"type": "string"}, email={"type": "string"}) | {"required": ["username", "email"]}
    return await elicit(context, params.arguments["message"], schema)


@tool
async def elicitation_sep1034_defaults(context, params):
    schema = form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return await elicit(context, "Check these.", schema)


@tool
async def elicitation_sep1330_enums(context, params):
    untitled = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{number}", "title": f"Number {number}"} for number in (1, 2, 3)]
    schema = form(
        untitledSingle=untitled,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        untitledMulti={"type": "array", "items": untitled},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return await elicit(context, "Choose.", schema)


@tool
async def trigger_tool_change(context, params):
    await bus.publish(ToolsListChanged())
    return content(text("Changed."))


@tool
async def trigger_prompt_change(context, params):
    await bus.publish(PromptsListChanged())
    return content(text("Changed."))


# Calls in several steps (SEP-2322)


def asks_for(field, kind="string"):
    schema = form(**{field: {"type": kind}}) | {"required": [field]}
    return {"method": "elicitation/create", "params": {"message": f"Give the {field}.", "requestedSchema": schema}}


ASKS_MODEL = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": text("Say something.")}], "maxTokens": 50},
}
ASKS_ROOTS = {"method": "roots/list", "params": {}}


def signed(state):
    return f"{state}.{hmac.digest(STATE_KEY, state.encode(), 'sha256').hex()}"


def input_required(requests, state=None):
    return types.InputRequiredResult.model_validate(
        {"inputRequests": requests, "requestState": state and signed(state)}
    )


def state_of(params):
    state = (params.request_state or "").rpartition(".")[0]
    if params.request_state and params.request_state != signed(state):
        raise MCPError(types.INVALID_PARAMS, "The requestState was altered.")
    return state


def needs(requests, state=None):
    """A tool that goes on once it has an answer to each request."""

    async def run(context, params):
        if requests.keys() <= (params.input_responses or {}).keys() and state_of(params) == (state or ""):
            return content(text(f"state-ok: {params.input_responses}"))
        return input_required(requests, state)

    return run


EVERY_KIND = {"user_name": asks_for("name"), "greeting": ASKS_MODEL, "client_roots": ASKS_ROOTS}
tools |= {
    "test_streaming_elicitation": needs({"user_name": asks_for("name")}),
    "test_input_required_result_elicitation": needs({"user_name": asks_for("name")}),
    "test_input_required_result_sampling": needs({"capital_question": ASKS_MODEL}),
    "test_input_required_result_list_roots": needs({"client_roots": ASKS_ROOTS}),
    "test_input_required_result_request_state": needs({"confirm": asks_for("ok", "boolean")}, "asked"),
    "test_input_required_result_tampered_state": needs({"confirm": asks_for("ok", "boolean")}, "asked"),
    "test_input_required_result_multiple_inputs": needs(EVERY_KIND, "asked"),
}


@tool
async def input_required_result_multi_round(context, params):
    state = state_of(params)
    if not state:
        return input_required({"step1": asks_for("name")}, "first")
    if state == "first":
        return input_required({"step2": asks_for("color")}, "second")
    return content(text("Both steps are done."))


@tool
async def input_required_result_capabilities(context, params):
    declared = context.session.client_capabilities
    requests = {"greeting": ASKS_MODEL} if declared.sampling is not None else {}
    if declared.elicitation is not None:
        requests["user_name"] = asks_for("name")
    return input_required(requests) if requests else content(text("Nothing can be asked."))


@tool
async def missing_capability(context, params):
    if context.session.client_capabilities.sampling is None:
        raise MCPError(-32021, "This needs sampling.", {"requiredCapabilities": {"sampling": {}}})
    return content(text("Sampling is there."))


# The methods


async def list_tools(context, params):
    listed = [{"name": name, "description": name, "inputSchema": form()} for name in (*FIXED_RESULTS, *tools)]
    return types.ListToolsResult.model_validate({"tools": listed})


async def call_tool(context, params):
    if params.name in tools:
        return await tools[params.name](context, params)
    return FIXED_RESULTS.get(params.name) or content(text("There is no such tool."), isError=True)


PROMPTS = {
    "test_simple_prompt": lambda arguments: [text("A plain prompt.")],
    "test_prompt_with_arguments": lambda arguments: [text(f"arg1={arguments['arg1']}, arg2={arguments['arg2']}")],
    "test_prompt_with_embedded_resource": lambda arguments: [embedded(arguments["resourceUri"]), text("Read it.")],
    "test_prompt_with_image": lambda arguments: [IMAGE, text("Look at it.")],
    "test_input_required_result_prompt": lambda arguments: [text("A prompt with context.")],
}


async def list_prompts(context, params):
    return types.ListPromptsResult(prompts=[types.Prompt(name=name, description=name) for name in PROMPTS])


async def get_prompt(context, params):
    if params.name == "test_input_required_result_prompt" and not params.input_responses:
        return input_required({"user_context": asks_for("context")})
    messages = [{"role": "user", "content": block} for block in PROMPTS[params.name](params.arguments)]
    return types.GetPromptResult.model_validate({"messages": messages})


RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Static text."},
    "test://static-binary": {"mimeType": "image/png", "blob": PNG},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched."},
}


async def list_resources(context, params):
    return types.ListResourcesResult(
        resources=[types.Resource(uri=uri, name=uri, description=uri) for uri in RESOURCES]
    )


async def list_templates(context, params):
    template = {"uriTemplate": "test://template/{id}/data", "name": "data"}
    return types.ListResourceTemplatesResult.model_validate({"resourceTemplates": [template]})


async def read_resource(context, params):
    found = RESOURCES.get(params.uri)
    if params.uri.startswith("test://template/"):
        found = {"mimeType": "application/json", "text": json.dumps({"id": params.uri.split("/")[3]})}
    if found is None:
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": params.uri})
    return types.ReadResourceResult.model_validate({"contents": [{"uri": params.uri} | found]})


async def complete(context, params):
    return types.CompleteResult(completion=types.Completion(values=["paris", "park"]))


async def accept(context, params):
    return types.EmptyResult()


server = Server(
    "conformance",
    version="1",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_prompts=list_prompts,
    on_get_prompt=get_prompt,
    on_list_resources=list_resources,
    on_list_resource_templates=list_templates,
    on_read_resource=read_resource,
    on_subscribe_resource=accept,
    on_unsubscribe_resource=accept,
    on_set_logging_level=accept,
    on_completion=complete,
    on_subscriptions_listen=ListenHandler(bus),
)


async def serve_stdio():
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options(NotificationOptions()))


if __name__ == "__main__":
    asyncio.run(serve_stdio())
else:
    app = server.streamable_http_app()
    if "SECRET" in os.environ:
        from authsrv.guard import Guard

        app = Guard(app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], secret=os.environ["SECRET"])
