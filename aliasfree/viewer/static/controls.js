// Copies the state to the form's controls and back.

const form = document.getElementById("controls");
const getElement = (id) => document.getElementById(id);
let shownOptions;

const createOptions = (texts) => texts.map((text, index) => new Option(text, index));

function createStyleButton(index) {
  return Object.assign(document.createElement("button"), { type: "button", textContent: index, value: index });
}

// The rows and the options that depend on the model.
export function showModelControls(model, sources, state) {
  if (shownOptions === (shownOptions = JSON.stringify([model, sources.map(({ name }) => name), state.source]))) return;
  getElement("class-row").hidden = !model.classes.length;
  getElement("label").replaceChildren(...createOptions(model.classes));
  getElement("vector-row").hidden = !model.vector_length;
  getElement("label-vector").placeholder = Array(model.vector_length).fill(0).join(", ");
  getElement("direction").replaceChildren(...createOptions([...Array(model.directions).keys()]));
  getElement("layer").replaceChildren(new Option("none", ""), ...Object.keys(model.layers).map((text) => new Option(text)));
  getElement("styles").replaceChildren(...Array.from({ length: model.styles }, (_, index) => createStyleButton(index)));
  for (const id of ["transform", "anchor-row", "error-panel"]) getElement(id).hidden = !model.has_input_transform;
  getElement("canvas").hidden = !model.has_canvas;
  getElement("blend").hidden = sources.length < 2;
  const others = createOptions(sources.map(({ name }) => name)).filter((_, index) => index !== state.source);
  getElement("blend-source").replaceChildren(new Option("none", -1), ...others);
  getElement("blend-depth").max = model.styles - 1;
  getElement("canvas").open ||= state.width !== 1 || state.height !== 1;
  getElement("blend").open ||= state.blendSource >= 0;
  getElement("inside").open ||= Boolean(state.layer);
}

// Text that is being typed is left as it is, and so is invalid text unless `replacesInvalid`.
export function showControls(state, model, replacesInvalid = false) {
  getElement("channel").max = Math.max((model?.layers[state.layer] ?? 0) - 1, 0);
  for (const control of [...form.elements].filter(({ name }) => name)) {
    const isTyped = ["number", "text"].includes(control.type) && (control.matches(":focus") || !control.validity.valid);
    if (control.type === "checkbox") control.checked = state[control.name];
    else if (replacesInvalid || !isTyped) control.value = state[control.name];
  }
  [getElement("amount").value, getElement("edit-layers").value] = state.edits[state.direction] ?? [0, "all"];
  for (const option of getElement("direction").options) {
    const [amount] = state.edits[option.value] ?? [];
    option.text = amount ? `${option.value} (${amount})` : option.value;
  }
  for (const button of getElement("styles").children) button.ariaPressed = state.mixedStyles.includes(Number(button.value));
  for (const output of form.querySelectorAll("output:not([id])")) output.value = output.previousElementSibling.value;
}

// An invalid value leaves the state unchanged.
export function readControl(control, state) {
  if (["amount", "edit-layers"].includes(control.id)) {
    state.edits[state.direction] = [Number(getElement("amount").value), getElement("edit-layers").value];
  } else if (control.name && control.validity.valid) {
    const value = control.type === "checkbox" ? control.checked : control.value;
    state[control.name] = typeof state[control.name] === "number" ? Number(value) : value;
    if (control.name === "seed") state.x = state.y = 0;
  }
}

export function findInputError() {
  const control = [...form.elements].find((element) => element.name && !element.validity.valid);
  if (!control) return null;
  const [name, kind] = [control.labels[0].firstChild.textContent.trim(), control.step ? "number" : "whole number"];
  return new Error(`${name} must be a ${kind} from ${control.min} to ${control.max}. Its last valid value is in use.`);
}
