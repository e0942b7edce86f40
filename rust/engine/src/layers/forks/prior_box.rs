//! PriorBox, from SSD: the boxes that a detector's offsets refer to, for each pixel of a feature map.
//!
//! They depend only on shapes and constants, so a plan computes them once, in its set-up stage.

use ferrocaffe_proto::schema::{LayerParameter, PriorBoxParameter};

use crate::boxes::Corners;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

/// Aspect ratios that are nearer than this are the same.
const SAME_RATIO: f32 = 1e-6;

/// Far more boxes for a pixel than any model has. It keeps a wild definition from taking long.
const MAX_BOXES: usize = 4096;

/// The sizes that FaceBoxes repeats around each centre, and the shifts along either axis.
const DENSIFIED: [(f32, &[f32]); 2] = [(32.0, &[-16.0, -8.0, 0.0, 8.0]), (64.0, &[-16.0, 0.0])];

struct PriorBox {
    /// Heights before widths, where the definition fixes them.
    image: Option<[f32; 2]>,
    step: Option<[f32; 2]>,
    clip: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.prior_box_param.clone().unwrap_or_default();
    let image =
        axes::pair("img_size", param.img_size, param.img_h, param.img_w)?.map(|sizes| sizes.map(|size| size as f32));
    let step = axes::pair("step", param.step, param.step_h, param.step_w)?;
    setup.expect(if image.is_some() { 1..=2 } else { 2..=2 }, 1..=1)?;
    for (name, values) in [
        ("min_size", &param.min_size[..]),
        ("max_size", &param.max_size),
        ("aspect_ratio", &param.aspect_ratio),
        ("variance", &param.variance),
        ("width", &param.width),
        ("height", &param.height),
        ("img_size", image.as_slice().as_flattened()),
        ("step", step.as_slice().as_flattened()),
    ] {
        ensure!(values.len() <= MAX_BOXES, Definition, "{name} is given more than {MAX_BOXES} times");
        let wrong = values.iter().find(|value| !(**value > 0.0 && value.is_finite()));
        ensure!(wrong.is_none(), Definition, "{name} is {}, but must be positive", wrong.unwrap_or(&0.0));
    }

    let (sizes, offsets) = (reaches(&param)?, offsets(&param)?);
    ensure!(sizes.len() * offsets.len() <= MAX_BOXES, Definition, "it has more than {MAX_BOXES} boxes for a pixel");
    let boxes = || sizes.iter().flat_map(|&size| offsets.iter().map(move |&offset| (size, offset)));
    let reaches = boxes().flat_map(|(reach, _)| reach);
    add_corners(setup, "reaches", reaches.collect())?;
    add_corners(setup, "offsets", boxes().flat_map(|(_, [x, y])| [x, y, x, y]).collect())?;
    let variances = variances(&param.variance)?;
    add_corners(setup, "variances", boxes().flat_map(|_| variances).collect())?;
    (0..2).for_each(|bottom| setup.set_forced_backward(bottom, false));
    Logic::lowered(PriorBox { image, step, clip: param.clip() })
}

/// Declares an x and a y for each of the two corners of each box of a pixel.
fn add_corners(setup: &mut Setup<'_>, name: &'static str, values: Vec<f32>) -> Result<()> {
    setup.add_constant(name, super::constant(&[1, values.len() / 2, 2], &values)?);
    Ok(())
}

/// The corners of each box from its centre, in pixels of the image.
fn reaches(param: &PriorBoxParameter) -> Result<Vec<Corners>> {
    let sizes = sizes(param)?;
    if !param.densify() {
        return Ok(sizes
            .iter()
            .map(|&[width, height]| [-width, -height, width, height].map(|side| side / 2.0))
            .collect());
    }
    ensure!(sizes.len() == param.min_size.len(), Definition, "densify takes only min_size");
    let tiled = |size: f32| {
        let shifts = DENSIFIED.iter().find(|(own, _)| *own == size).map_or(&[0.0][..], |(_, shifts)| shifts);
        let half = (size - 1.0) / 2.0;
        shifts.iter().flat_map(move |y| shifts.iter().map(move |x| [x - half, y - half, x + half, y + half]))
    };
    Ok(param.min_size.iter().copied().flat_map(tiled).collect())
}

/// Sets `densify` in all PriorBox layers of FaceBoxes, whose definition does not say that it needs it. It shows in a
/// convolution beside one of them, which has offsets for 21 boxes where the sizes 32, 64 and 128 make three.
pub(super) fn densify_where_needed(layers: &mut [LayerParameter]) {
    let has_offsets_for = |boxes: u32, priors: &LayerParameter| {
        let beside = layers.iter().filter(|layer| layer.bottom.first() == priors.bottom.first());
        beside.filter_map(|layer| layer.convolution_param.as_ref()).any(|param| param.num_output() == 4 * boxes)
    };
    let is_short_of_boxes = |layer: &LayerParameter| {
        let has_the_sizes = layer.prior_box_param.as_ref().is_some_and(|param| {
            param.min_size == [32.0, 64.0, 128.0] && param.max_size.is_empty() && param.aspect_ratio.is_empty()
        });
        has_the_sizes && has_offsets_for(21, layer) && !has_offsets_for(3, layer)
    };
    if layers.iter().any(is_short_of_boxes) {
        for param in layers.iter_mut().flat_map(|layer| &mut layer.prior_box_param) {
            param.densify.get_or_insert(true);
        }
    }
}

/// The width and the height of each box, in pixels of the image.
fn sizes(param: &PriorBoxParameter) -> Result<Vec<[f32; 2]>> {
    let PriorBoxParameter { min_size, max_size, aspect_ratio, width, height, .. } = param;
    if !width.is_empty() || !height.is_empty() {
        ensure!(width.len() == height.len(), Definition, "it has {} widths, but {} heights", width.len(), height.len());
        let alone = min_size.is_empty() && max_size.is_empty() && aspect_ratio.is_empty();
        ensure!(alone, Definition, "width and height exclude min_size, max_size and aspect_ratio");
        return Ok(width.iter().zip(height).map(|(&width, &height)| [width, height]).collect());
    }
    ensure!(!min_size.is_empty(), Definition, "min_size is missing");
    let (least, most) = (min_size.len(), max_size.len());
    ensure!(most == 0 || most == least, Definition, "it has {least} of min_size, but {most} of max_size");
    let mut ratios = vec![1.0_f32];
    for &ratio in aspect_ratio {
        if !ratios.iter().any(|known| (known - ratio).abs() < SAME_RATIO) {
            ratios.extend([ratio].into_iter().chain(param.flip().then(|| ratio.recip())));
        }
    }
    let mut sizes = Vec::new();
    for (index, &min) in min_size.iter().enumerate() {
        sizes.push([min; 2]);
        if let Some(&max) = max_size.get(index) {
            ensure!(max > min, Definition, "max_size {max} must exceed min_size {min}");
            sizes.push([(min * max).sqrt(); 2]);
        }
        sizes.extend(ratios[1..].iter().map(|ratio| [min * ratio.sqrt(), min / ratio.sqrt()]));
        if sizes.len() > MAX_BOXES {
            break;
        }
    }
    Ok(sizes)
}

/// The x and the y of each centre within a pixel of the feature map.
fn offsets(param: &PriorBoxParameter) -> Result<Vec<[f32; 2]>> {
    let PriorBoxParameter { offset, offset_w, offset_h, .. } = param;
    if offset_w.is_empty() && offset_h.is_empty() {
        let lower = param.denser_prior_boxes().then(|| [param.offset(), 1.0]);
        return Ok([[param.offset(); 2]].into_iter().chain(lower).collect());
    }
    ensure!(!param.denser_prior_boxes(), Definition, "denser_prior_boxes excludes offset_h and offset_w");
    let paired = offset.is_none() && offset_w.len() == offset_h.len();
    ensure!(paired, Definition, "give either offset, or offset_h and offset_w equally often");
    Ok(offset_w.iter().zip(offset_h).map(|(&x, &y)| [x, y]).collect())
}

fn variances(given: &[f32]) -> Result<[f32; 4]> {
    ensure!(matches!(given.len(), 0 | 1 | 4), Definition, "variance is given {} times, not 1 or 4", given.len());
    Ok(given.try_into().unwrap_or([given.first().copied().unwrap_or(0.1); 4]))
}

impl Layer for PriorBox {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let [_, _, rows, columns] = axes::as_images(&io.bottom(0).shape())?;
        let image = match self.image {
            Some(sizes) => sizes,
            None => {
                axes::as_images(&io.bottom(1).shape()).map(|[_, _, height, width]| [height as f32, width as f32])?
            }
        };
        let step = self.step.unwrap_or([image[0] / rows as f32, image[1] / columns as f32]);
        let corners = io.constant("reaches").count() / 2;
        let (builder, grid) = (io.builder(), [rows, columns, corners, 2]);
        shape::check(&grid)?;
        let [reaches, offsets, variances] =
            ["reaches", "offsets", "variances"].map(|name| io.constant(name).reshape(&[1, 1, corners, 2]));
        let is_y = builder.coordinate(&grid, 3);
        let pixel = is_y.select(builder.coordinate(&grid, 0), builder.coordinate(&grid, 1));
        let boxes = ((pixel + offsets) * is_y.select(step[0], step[1]) + reaches) / is_y.select(image[0], image[1]);
        let boxes = if self.clip { boxes.max(0.0).min(1.0) } else { boxes };
        let rows = [boxes, variances.broadcast(&grid)].map(|row| row.reshape(&[1, 1, shape::count(&grid)]));
        Ok(vec![builder.concat(&rows, 1)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        (0..io.bottom_count()).for_each(|bottom| io.set_bottom_diff(bottom, || io.bottom(bottom).zeros_like()));
        Ok(())
    }
}
