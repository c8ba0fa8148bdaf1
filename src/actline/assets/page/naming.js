// The "naming" mode: a modal text field with completion, for a label or for a list of tags.

const MAX_COMPLETIONS = 7;
const knownLabels = { used: [], builtIn: [] };
let field = null; // the options of `openField`, and its state, while the field is open

const isFieldDirty = () => field !== null && $("#label").value !== field.text;

/**
 * Opens the field with `text`. `suggestions` are offered at once, and `vocabulary` after the first character.
 * With `isList`, completion applies after the last comma. `onAccept` receives the entered text.
 */
function openField(options) {
  setSpeed(0);
  field = { isList: false, vocabulary: [], ...options, previousMode: state.mode, opener: document.activeElement };
  setMode("naming");
  $("#naming").hidden = false;
  $("#naming label").textContent = field.caption;
  Object.assign($("#label"), { value: field.text, placeholder: field.placeholder });
  $("#label").focus();
  $("#label").select();
  renderCompletions("");
}

/** `ranking` holds the model's labels, which are offered after those of reviewed segments. */
function openLabelField({ ranking = [], ...options }) {
  const reviewed = state.segments.filter((segment) => segment.reviewed).map((segment) => segment.label);
  knownLabels.used = [...new Set([...reviewed, ...ranking, ...knownLabels.used])].filter(Boolean);
  openField({ placeholder: "A label, or nothing for none of them", suggestions: knownLabels.used, vocabulary: knownLabels.builtIn, ...options });
}

/** Passes `text` to `onAccept`, or cancels if it is undefined. */
function closeField(text) {
  const { onAccept, previousMode, opener } = field;
  field = null;
  $("#label").blur();
  $("#naming").hidden = true;
  setMode(previousMode);
  setRange(null);
  if (opener.matches(".card")) opener.focus({ preventScroll: true });
  if (text !== undefined) onAccept(text.trim());
}

const acceptField = () => closeField(field.completions[field.selectedIndex] ?? $("#label").value);

function renderCompletions(text) {
  const prefix = field.isList ? text.match(/^(.*,\s*)?/)[0] : "", query = text.slice(prefix.length).trim().toLowerCase();
  const matches = [...field.suggestions, ...(query ? field.vocabulary : [])].filter((label) => label.toLowerCase().includes(query));
  const prefixMatches = matches.filter((label) => label.toLowerCase().startsWith(query));
  field.completions = [...new Set([...prefixMatches, ...matches])].slice(0, MAX_COMPLETIONS).map((label) => prefix + label);
  $("#completions").replaceChildren(...field.completions.map((completion, index) => {
    const item = Object.assign(createElement("li", "", completion), { id: `completion-${index}`, role: "option" });
    // The second click of a double click that opened the list must not choose from it.
    item.addEventListener("click", (event) => event.detail > 1 || closeField(completion));
    return item;
  }));
  selectCompletion(-1);
}

function selectCompletion(index) {
  field.selectedIndex = clamp(index, -1, field.completions.length - 1);
  [...$("#completions").children].forEach((item, i) => item.setAttribute("aria-selected", i === field.selectedIndex));
  $("#label").setAttribute("aria-activedescendant", field.selectedIndex < 0 ? "" : `completion-${field.selectedIndex}`);
}

keyHandlers.naming = (event, key) => {
  $("#label").focus();
  if (key === "Escape") closeField();
  else if (key === "ArrowDown") selectCompletion(field.selectedIndex + 1);
  else if (key === "ArrowUp") selectCompletion(field.selectedIndex - 1);
  else if (key === "Tab") renderCompletions(($("#label").value = field.completions[Math.max(field.selectedIndex, 0)] ?? $("#label").value));
  else if (!event.repeat || isFieldDirty() || !keyBindings.has(key) || key.startsWith("Arrow")) return; // Else the opening key is still held.
  event.preventDefault();
};

/** Outside the field, the player and Confirm work. Any other click cancels an unchanged field, and is blocked by a changed one. */
function interceptPointer(event) {
  if (!field || event.target.matches("#label")) return;
  if (event.type === "mousedown") event.preventDefault(); // The field keeps the focus.
  if (event.target.closest("#naming, #screen, #transport, [data-command=confirm]")) return;
  const isOpener = event.target.closest(`[data-command=${field.command}]`);
  if (!isOpener && !isFieldDirty()) return closeField();
  event.stopPropagation();
  if (event.type === "click") event.preventDefault();
  if (!isOpener) showToast(`Press Enter to save “${$("#label").value}”, or Esc to discard it.`);
}

for (const type of ["pointerdown", "mousedown", "click"]) addEventListener(type, interceptPointer, { capture: true });
$("#label").addEventListener("input", ({ target }) => renderCompletions(target.value));
$("#naming").addEventListener("submit", (event) => {
  event.preventDefault();
  acceptField();
});
request("labels").then((labels) => Object.assign(knownLabels, labels), () => {}); // Typing works without completions.
