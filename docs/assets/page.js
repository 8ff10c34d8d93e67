// The install command has the wheel's full address, wherever the site is served from.
const copyButton = document.getElementById("copy-install");
copyButton.addEventListener("click", async () => {
  const command = `pip install ${document.getElementById("wheel").href}`;
  try {
    await navigator.clipboard.writeText(command);
    copyButton.textContent = "Copied";
  } catch {
    window.prompt("Copy this command:", command); // Only a secure page may use the clipboard.
  }
});

// A link to something that is folded away opens it.
function openTarget() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  let fold = target?.closest("details");
  if (!fold) return;
  for (; fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.scrollIntoView();
}
window.addEventListener("hashchange", openTarget);
openTarget();
