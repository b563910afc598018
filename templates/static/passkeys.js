// A form with data-passkey asks the browser for a credential, then posts it like any other form.
const decode = (text) => Uint8Array.from(atob(text.replace(/-/g, "+").replace(/_/g, "/")), (char) => char.charCodeAt(0));
const encode = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes))).replace(/\+/g, "-").replace(/\//g, "_").replace(/=+$/, "");

async function ask(publicKey) {
  publicKey.challenge = decode(publicKey.challenge);
  if (publicKey.user) {
    for (const one of [publicKey.user, ...publicKey.excludeCredentials]) one.id = decode(one.id);
  }
  const credential = await navigator.credentials[publicKey.user ? "create" : "get"]({ publicKey });
  const response = {};
  for (const name of ["clientDataJSON", "attestationObject", "authenticatorData", "signature", "userHandle"]) {
    if (credential.response[name]) response[name] = encode(credential.response[name]);
  }
  return JSON.stringify({ id: credential.id, rawId: encode(credential.rawId), type: credential.type, response });
}

for (const form of window.PublicKeyCredential ? document.querySelectorAll("form[data-passkey]") : []) {
  form.hidden = false;
  form.addEventListener("submit", async (event) => {
    const button = event.submitter;
    if (button?.formNoValidate) return; // Deny needs no passkey.
    event.preventDefault();
    try {
      form.elements.credential.value = await ask(JSON.parse(form.dataset.passkey));
      if (button?.name) {
        // form.submit() sends no button.
        form.append(Object.assign(document.createElement("input"), { type: "hidden", name: button.name, value: button.value }));
      }
      form.submit();
    } catch (error) {
      const problem = form.querySelector("[role=alert]");
      problem.textContent =
        error.name === "InvalidStateError"
          ? "This device already has a passkey for your account."
          : "No passkey was used. Try again, or choose another way.";
      problem.hidden = false;
    }
  });
}
