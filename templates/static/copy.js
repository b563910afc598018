// Puts a Copy button after each element of the class "copy". Without it, one click still selects the whole text.
for (const source of navigator.clipboard ? document.querySelectorAll(".copy") : []) {
  const button = document.createElement("button");
  button.type = "button";
  button.className = "copy-button";
  button.textContent = "Copy";
  button.setAttribute("aria-live", "polite");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  const row = document.createElement(source.tagName === "PRE" ? "div" : "span");
  row.className = "copy-row";
  source.replaceWith(row);
  row.append(source, button);
}
